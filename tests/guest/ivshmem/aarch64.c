/*
 * QEMU's `virt` machine with highmem=off and a GICv2, whose v2m frame turns
 * MSIs into interrupts. The MMU stays off.
 */
#include "ivshmem_regs.h"
#include "platform.h"
#include "tandem_regs.h"

#define WORD(address) (*(volatile uint32_t *)(uintptr_t)(address))
#define BYTE(address) (*(volatile uint8_t *)(uintptr_t)(address))

#define DISTRIBUTOR 0x08000000
#define CPU_INTERFACE 0x08010000
#define MSI_FRAME 0x08020000
#define UART 0x09000000
#define REGISTERS 0x10000000
#define MSIX_TABLE 0x10001000
#define MEMORY 0x20000000
#define CONFIG_SPACES 0x3f000000
#define PSCI_SYSTEM_OFF 0x84000008

static unsigned first_interrupt;

/* Interrupts come only within the two functions below, which have saved what a call may change. */
__asm__(".globl _start\n"
	"_start: ldr x0, =0x41000000\n mov sp, x0\n adr x0, vectors\n msr vbar_el1, x0\n b main\n"
	".ltorg\n"
	".globl sleep_until_interrupt, take_interrupts\n"
	"sleep_until_interrupt: wfi\n"
	"take_interrupts: msr daifclr, 2\n isb\n msr daifset, 2\n ret\n"
	".balign 2048\n vectors: .skip 0x280\n"
	"str x30, [sp, -16]!\n bl on_interrupt\n ldr x30, [sp], 16\n eret\n");

void on_interrupt(void)
{
	unsigned interrupt = WORD(CPU_INTERFACE + 0x0c);

	if (interrupt - first_interrupt < 2)
		counts[interrupt - first_interrupt]++;
	WORD(CPU_INTERFACE + 0x10) = interrupt;
}

void write_barrier(void)
{
	__asm__ volatile("dsb sy" : : : "memory");
}

void print(const char *text)
{
	while (*text)
		WORD(UART) = *text++;
}

static void route(unsigned vector)
{
	unsigned interrupt = first_interrupt + vector;

	/* To this CPU, on an edge, and enabled. */
	BYTE(DISTRIBUTOR + 0x800 + interrupt) = 1;
	WORD(DISTRIBUTOR + 0xc00 + interrupt / 16 * 4) |= 2u << interrupt % 16 * 2;
	WORD(DISTRIBUTOR + 0x100 + interrupt / 32 * 4) = 1u << interrupt % 32;
	WORD(MSIX_TABLE + 16 * vector) = MSI_FRAME + 0x40;
	WORD(MSIX_TABLE + 16 * vector + 8) = interrupt;
	WORD(MSIX_TABLE + 16 * vector + 12) = 0;
}

int main(void)
{
	uintptr_t config = CONFIG_SPACES;

	while (WORD(config) != (IVSHMEM_PCI_DEVICE << 16 | TANDEM_PCI_VENDOR))
		config += 1 << 15;
	WORD(config + 0x10) = REGISTERS;
	WORD(config + 0x14) = MSIX_TABLE;
	WORD(config + 0x18) = MEMORY;
	WORD(config + 0x04) = 0x6;
	WORD(config + BYTE(config + 0x34)) |= 1u << 31;

	first_interrupt = WORD(MSI_FRAME + 0x08) >> 16 & 0x3ff;
	WORD(DISTRIBUTOR) = 1;
	WORD(CPU_INTERFACE + 0x04) = 0xff;
	WORD(CPU_INTERFACE) = 1;
	route(0);
	route(1);
	exchange((void *)REGISTERS, (void *)MEMORY);
	__asm__ volatile("mov x0, %0\n hvc 0" : : "r"((uint64_t)PSCI_SYSTEM_OFF) : "x0");
	return 0;
}
