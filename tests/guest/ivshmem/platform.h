/* What exchange.c needs of a machine with an ivshmem device of two vectors. */
#include <stdint.h>

/* Interrupts taken, by vector. */
extern volatile uint32_t counts[2];

void exchange(volatile uint32_t *registers, volatile uint32_t *memory);

void print(const char *text);
/* Both run with interrupts off, and take those that are due. */
void sleep_until_interrupt(void);
void take_interrupts(void);
void write_barrier(void);
