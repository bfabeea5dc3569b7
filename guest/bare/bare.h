/*
 * The runtime of a freestanding guest. A KVM without hardware virtualization interprets kernel mode
 * and has no SSE there, so keep the guest's kernel-mode code short and simple.
 */
#ifndef BARE_H
#define BARE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COM1 0x3f8
#define TIMER_VECTOR 0x3f
#define X2APIC_EOI 0x80b
#define XAPIC_EOI 0xfee000b0
#define MSI_TO_CPU0 0xfee00000u

#define TASK_SELECTOR 0x28

/* The CPU finds its stacks in a task state segment, which an entry of the GDT points to. */
struct __attribute__((packed)) task_state {
	uint32_t unused;
	uint64_t kernel_stack, more[3], spare_stack, rest[7];
	uint16_t reserved, forbidden_ports_at;
};

/* Loads the `size` bytes at `state`, after it has filled the spare stack in. */
void load_task_state(struct task_state *state, size_t size);

#define INTERRUPT __attribute__((interrupt))
struct interrupt_frame;

/* Each guest defines this. `boot_info` is PVH's start info or Linux's zero page. */
void guest_main(const void *boot_info);

void set_handler(unsigned vector, void (*handler)(struct interrupt_frame *));
/* Puts the local APIC's timer into TSC-deadline mode. Its interrupt only ends a halt. */
void set_up_timer(void);
/* Runs the handler of `vector` on a stack of its own, so that it works after an overflow. */
void use_spare_stack(unsigned vector);
/* Makes any access to the 4 KiB at `page` fault. It does nothing above 2 MiB. */
void unmap_page(void *page);
/* Always true on KVM. Without an x2APIC, acknowledge interrupts by writing to XAPIC_EOI. */
bool has_x2apic(void);
/* These two and power_off work in user mode too. */
void write_console(const void *bytes, size_t count);
void print(const char *text);
_Noreturn void power_off(void);

#define PORT_ACCESS(suffix, type)                                                        \
	static inline void out##suffix(uint16_t port, type value)                        \
	{                                                                                \
		__asm__ volatile("out %0, %1" : : "a"(value), "d"(port) : "memory");     \
	}                                                                                \
	static inline type in##suffix(uint16_t port)                                     \
	{                                                                                \
		type value;                                                              \
		__asm__ volatile("in %1, %0" : "=a"(value) : "d"(port) : "memory");      \
		return value;                                                            \
	}
PORT_ACCESS(8, uint8_t)
PORT_ACCESS(16, uint16_t)
PORT_ACCESS(32, uint32_t)

static inline uint32_t read32(uintptr_t address)
{
	return *(volatile uint32_t *)address;
}

static inline void write32(uintptr_t address, uint32_t value)
{
	*(volatile uint32_t *)address = value;
}

static inline void write_msr(uint32_t index, uint64_t value)
{
	__asm__ volatile("wrmsr" : : "c"(index), "a"((uint32_t)value), "d"((uint32_t)(value >> 32)) : "memory");
}

static inline uint64_t ticks(void)
{
	uint32_t low, high;

	__asm__ volatile("rdtsc" : "=a"(low), "=d"(high));
	return (uint64_t)high << 32 | low;
}

static inline void end_of_interrupt(void)
{
	write_msr(X2APIC_EOI, 0);
}

/* Interrupts are off outside this call, so none slips in between a check and the wait. */
static inline void wait_for_interrupt(void)
{
	__asm__ volatile("sti; hlt; cli" : : : "memory");
}

#endif
