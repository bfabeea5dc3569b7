/* A PC: Tandem's, or QEMU's on KVM or TCG. */
#include "bare.h"
#include "ivshmem_regs.h"
#include "pci.h"
#include "platform.h"
#include "tandem_regs.h"

#define FIRST_VECTOR 0x40

static bool is_x2apic;

static inline void count(unsigned vector)
{
	counts[vector]++;
	if (is_x2apic)
		end_of_interrupt();
	else
		write32(XAPIC_EOI, 0);
}

static INTERRUPT void on_0(struct interrupt_frame *frame)
{
	count(0);
}

static INTERRUPT void on_1(struct interrupt_frame *frame)
{
	count(1);
}

void sleep_until_interrupt(void)
{
	wait_for_interrupt();
}

/* The port write leaves the guest, which is when a software KVM looks for interrupts. */
void take_interrupts(void)
{
	__asm__ volatile("sti; out %%al, $0x80; nop; cli" : : : "memory");
}

/* x86 keeps stores in order. */
void write_barrier(void)
{
}

void guest_main(const void *boot_info)
{
	unsigned slot = pci_find(TANDEM_PCI_VENDOR, IVSHMEM_PCI_DEVICE);

	is_x2apic = has_x2apic();
	set_handler(FIRST_VECTOR, on_0);
	set_handler(FIRST_VECTOR + 1, on_1);
	pci_enable(slot);
	pci_route(slot, 0, FIRST_VECTOR);
	pci_route(slot, 1, FIRST_VECTOR + 1);
	exchange((void *)pci_bar(slot, 0), (void *)pci_bar(slot, 2));
	/* Where QEMU's q35 takes a power-off. */
	out16(0x604, 0x2000);
}
