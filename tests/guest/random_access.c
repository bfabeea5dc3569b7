/*
 * A guest that misbehaves on every vCPU: accesses of each size at random ports
 * and device addresses, while BARs move and masks toggle. It says "survived"
 * when each of its four vCPUs has made ENOUGH, and goes on.
 */
#include "bare.h"

#define CPUS 4
#define ENOUGH 3000
#define TRAMPOLINE 0x10000
#define X2APIC_COMMAND 0x830
#define WINDOW 0xc0000000u

static unsigned started, survivors;
uint8_t stacks[CPUS][4096] __attribute__((aligned(16)));
uint32_t stacks_taken;

/* From real mode straight to long mode. */
extern char trampoline[], trampoline_cr3[], trampoline_end[];
__asm__(".code16\n"
	"trampoline: lgdtl %cs:3f - trampoline\n"
	"mov $0x20, %eax; mov %eax, %cr4; mov %cs:trampoline_cr3 - trampoline, %eax; mov %eax, %cr3\n"
	"mov $0xc0000080, %ecx; mov $0x100, %eax; xor %edx, %edx; wrmsr\n"
	"mov $0x80000011, %eax; mov %eax, %cr0; ljmpl $8, $4f\n"
	"3: .word 23; .long 2f\n"
	"trampoline_cr3: .long 0\n"
	"trampoline_end: .balign 8\n"
	"2: .quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff\n"
	".code64\n"
	"4: mov $16, %eax; mov %eax, %ss; mov %eax, %ds; mov %eax, %es\n"
	"mov $4096, %eax; lock xadd %eax, stacks_taken; lea stacks + 4096(%rax), %rsp; call misbehave");

/* They would end the run, or garble our one line. */
static bool is_spared(uint16_t port)
{
	static const uint16_t spared[] = { 0x64, 0x90, 0xf4, 0x3f8, 0x3fc, 0x504, 0x600, 0x604 };

	for (unsigned i = 0; i < sizeof(spared) / sizeof(*spared); i++)
		if ((port & ~3) == spared[i])
			return true;
	return port == 0xcf9;
}

static void access_port(uint16_t port, unsigned kind, uint32_t value)
{
	if (is_spared(port) || is_spared(port + 3))
		return;
	switch (kind % 6) {
	case 0: return out8(port, value);
	case 1: return out16(port, value);
	case 2: return out32(port, value);
	case 3: return (void)in8(port);
	case 4: return (void)in16(port);
	case 5: return (void)in32(port);
	}
}

#define ACCESS(type) (kind & 4 ? (void)*(volatile type *)address : (void)(*(volatile type *)address = value))

static void access_memory(uintptr_t address, unsigned kind, uint64_t value)
{
	switch (kind & 3) {
	case 0: return ACCESS(uint8_t);
	case 1: return ACCESS(uint16_t);
	case 2: return ACCESS(uint32_t);
	case 3: return ACCESS(uint64_t);
	}
}

static void configure(unsigned slot, unsigned offset, uint32_t value)
{
	out32(0xcf8, 1u << 31 | slot << 11 | offset);
	out32(0xcfc, value);
}

_Noreturn void misbehave(void)
{
	uint64_t state = __atomic_add_fetch(&started, 1, __ATOMIC_SEQ_CST);

	for (unsigned made = 0;; made++) {
		uint64_t random = (state = state * 6364136223846793005 + 1442695040888963407) >> 16;
		unsigned kind = random & 0xff, slot = 1 + (random >> 8) % 3, small = random >> 12 & 0xfff;
		uintptr_t page = WINDOW + (random >> 24 & 7) * 4096;
		/* As an MSI's data, these bits would make it a reset or an NMI. */
		uint64_t value = state * state & ~0x70000000700;

		switch (random >> 32 & 15) {
		case 0: configure(slot, 0x10 + 4 * (kind % 6), kind % 6 == 3 ? 0 : kind % 6 == 4 ? 0x1000 | (small & 0xc0) : page); break;
		case 1: configure(slot, 4, kind % 4 ? 7 : small); break;
		case 2: configure(slot, 0x40, kind % 4 ? 1u << 31 : value); break;
		case 3: kind % 8 ? access_port(0xcf8 + small % 8, kind / 8, value) : configure(slot, small & 0xfc, value); break;
		case 4: access_port(kind & 64 ? state >> 48 : small, kind, value); break;
		case 5: access_port(0x1000 + small % 256, kind, value); break;
		case 6 ... 8: write32(page + (small & 0x1f0) + 12, kind & 1); break;
		case 9 ... 12: access_memory(page + (small & 0x13c), kind % 3 ? kind / 3 * 4 + 2 : kind, value); break;
		default: access_memory(page + small, kind, value);
		}
		if (made == ENOUGH && __atomic_add_fetch(&survivors, 1, __ATOMIC_SEQ_CST) == CPUS)
			print("survived\n");
	}
}

void guest_main(const void *boot_info)
{
	const uint64_t all_others = 3 << 18, init = 0x4500, start = 0x4600;
	uintptr_t top_table;

	__builtin_memcpy((void *)TRAMPOLINE, trampoline, trampoline_end - trampoline);
	__asm__("mov %%cr3, %0" : "=r"(top_table));
	write32(TRAMPOLINE + (trampoline_cr3 - trampoline), top_table);
	write_msr(X2APIC_COMMAND, all_others | init);
	write_msr(X2APIC_COMMAND, all_others | start | TRAMPOLINE >> 12);
	misbehave();
}
