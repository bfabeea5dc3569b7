/* Switches a freestanding guest to user mode, and lets it halt there. */
#include "user.h"

#include "bare.h"

#define USER_CODE (0x18 | 3)
#define USER_DATA (0x20 | 3)
#define PROTECTION_FAULT 13
#define FLAGS_INTERRUPTS 0x200

static struct __attribute__((packed)) {
	struct task_state head;
	/*
	 * The I/O permission bitmap, which allows every port. A software KVM ignores IOPL in the
	 * flags.
	 */
	uint8_t forbidden_ports[65536 / 8 + 1];
} task_state;

static uint8_t kernel_stack[4096] __attribute__((aligned(16)));
/* Its first page is the guard. */
static uint8_t user_stack[4096 + 65536] __attribute__((aligned(4096), section(".bss.stack")));
static void (*user_main)(void);

/*
 * Emulates the `hlt` in user_sleep: arms the timer with the deadline in rdi, halts, and returns to
 * the next instruction. Any other protection fault goes to fault.c, or without that file becomes
 * a triple fault.
 */
void on_protection_fault(struct interrupt_frame *);
__asm__("on_protection_fault:\n"
	"push %rax; mov 16(%rsp), %rax; shr $32, %rax; jnz 2f\n"
	"mov 16(%rsp), %rax; cmpb $0xf4, (%rax); jne 2f\n"
	"test %rdi, %rdi; jz 1f\n"
	"push %rcx; push %rdx; mov $0x6e0, %ecx; mov %edi, %eax; mov %rdi, %rdx; shr $32, %rdx\n"
	"wrmsr; pop %rdx; pop %rcx\n"
	"1: sti; hlt; cli; pop %rax; add $8, %rsp; incq (%rsp); iretq\n"
	".weak enter_fault; 2: mov $enter_fault, %eax; test %eax, %eax; pop %rax; jz 3f; push $13; jmp enter_fault\n"
	"3: push $0; push $0; lidt (%rsp); ud2");

static void start(void)
{
	user_main();
	power_off();
}

void run_in_user_mode(void (*main)(void), bool takes_interrupts)
{
	user_main = main;
	unmap_page(user_stack);
	task_state.head.kernel_stack = (uintptr_t)kernel_stack + sizeof(kernel_stack);
	task_state.head.forbidden_ports_at = sizeof(task_state.head);
	load_task_state(&task_state.head, sizeof(task_state));
	set_handler(PROTECTION_FAULT, on_protection_fault);
	set_up_timer();
	__asm__ volatile("push %0; push %1; push %2; push %3; push %4; iretq"
			 :
			 : "i"(USER_DATA), "r"(user_stack + sizeof(user_stack) - 8),
			   "r"(takes_interrupts ? FLAGS_INTERRUPTS : 0ul), "i"(USER_CODE), "r"(start)
			 : "memory");
	__builtin_unreachable();
}
