/* Start-up, console output and power-off for a freestanding guest. */
#include "bare.h"

#include <cpuid.h>

#define APIC_BASE 0x1b
#define X2APIC_SPURIOUS 0x80f
#define X2APIC_TIMER 0x832
#define TSC_DEADLINE_MODE (2 << 17)
#define XAPIC_SPURIOUS 0xfee000f0
#define ACPI_SLEEP_PORT 0x600
#define ACPI_SLEEP_OFF 0x34

static uint64_t idt[256][2];
/* start.S defines these. */
extern uint64_t gdt[], small_pages[];
extern char stack_guard[];

void set_handler(unsigned vector, void (*handler)(struct interrupt_frame *))
{
	uint64_t at = (uintptr_t)handler;
	const uint64_t code_selector = 0x08, interrupt_gate = 0x8e;

	idt[vector][0] = (at & 0xffff) | code_selector << 16 | interrupt_gate << 40 | (at >> 16) << 48;
}

static INTERRUPT void on_timer(struct interrupt_frame *frame)
{
	end_of_interrupt();
}

void set_up_timer(void)
{
	set_handler(TIMER_VECTOR, on_timer);
	write_msr(X2APIC_TIMER, TSC_DEADLINE_MODE | TIMER_VECTOR);
}

void load_task_state(struct task_state *state, size_t size)
{
	static char spare_stack[2048] __attribute__((aligned(16)));
	const uint64_t base = (uintptr_t)state, available = 0x89;

	state->spare_stack = (uintptr_t)spare_stack + sizeof(spare_stack);
	gdt[TASK_SELECTOR / 8] = (size - 1) | (base & 0xffffff) << 16 | available << 40 | (base >> 24) << 56;
	__asm__ volatile("ltr %w0" : : "r"(TASK_SELECTOR) : "memory");
}

void use_spare_stack(unsigned vector)
{
	static struct task_state state;

	if (!state.spare_stack)
		load_task_state(&state, sizeof(state));
	idt[vector][0] |= 1ul << 32;
}

void unmap_page(void *page)
{
	if ((uintptr_t)page >= 2 << 20)
		return;
	small_pages[(uintptr_t)page / 4096] = 0;
	__asm__ volatile("invlpg (%0)" : : "r"(page) : "memory");
}

void write_console(const void *bytes, size_t count)
{
	__asm__ volatile("rep outsb" : "+S"(bytes), "+c"(count) : "d"(COM1) : "memory");
}

void print(const char *text)
{
	while (*text)
		out8(COM1, *text++);
}

void power_off(void)
{
	out8(ACPI_SLEEP_PORT, ACPI_SLEEP_OFF);
	for (;;)
		__asm__ volatile("cli; hlt");
}

bool has_x2apic(void)
{
	unsigned a, b, c, d;

	__cpuid(1, a, b, c, d);
	return c >> 21 & 1;
}

/* The compiler emits calls to memcpy and memset even in freestanding code. */
void *memcpy(void *to, const void *from, size_t count)
{
	void *start = to;

	__asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
	return start;
}

void *memset(void *to, int byte, size_t count)
{
	void *start = to;

	__asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(byte) : "memory");
	return start;
}

/* fault.c defines this. Without that file, an exception is a triple fault. */
void catch_faults(void) __attribute__((weak));

/* start.S jumps here. */
_Noreturn void bare_start(const void *boot_info)
{
	struct __attribute__((packed)) {
		uint16_t limit;
		void *base;
	} table = { sizeof(idt) - 1, idt };

	__asm__ volatile("lidt %0" : : "m"(table));
	unmap_page(stack_guard);
	if (catch_faults)
		catch_faults();
	/* Mask both PICs, and turn on the boot CPU's APIC. */
	out8(0x21, 0xff);
	out8(0xa1, 0xff);
	if (has_x2apic()) {
		write_msr(APIC_BASE, 0xfee00d00);
		write_msr(X2APIC_SPURIOUS, 0x1ff);
	} else {
		write32(XAPIC_SPURIOUS, 0x1ff);
	}
	guest_main(boot_info);
	power_off();
}
