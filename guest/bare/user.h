/* User mode, which runs at full speed on a software KVM too. It may use ports and all memory. */
#ifndef USER_H
#define USER_H

#include <stdbool.h>
#include <stdint.h>

/*
 * Runs `main` in user mode, and then powers off. Unless `takes_interrupts` is set, interrupts are
 * taken only inside user_sleep.
 */
_Noreturn void run_in_user_mode(void (*main)(void), bool takes_interrupts);

/* Halts until an interrupt, or until the TSC reaches `deadline` if that is not 0. */
static inline void user_sleep(uint64_t deadline)
{
	/* `hlt` faults in user mode, and the fault handler halts for us. */
	__asm__ volatile("hlt" : : "D"(deadline) : "memory");
}

#endif
