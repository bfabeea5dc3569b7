/* What the probe and the benchmarks' guest share: options, the clock, the link, and reports. */
#ifndef KIT_H
#define KIT_H

#include "bare.h"
#include "tandem_queue.h"

#define DATA_VECTOR 0x40

/* report.c: the command line, the clock, and lines that begin with "pingpong: ". */
/* Options count from the first word that holds `first`: on a software KVM, each search is slow. */
void read_options(const void *boot_info, const char *first);
/* What follows `prefix` on the command line, or NULL. */
const char *option(const char *prefix);
uint64_t number_option(const char *prefix, uint64_t otherwise);
/* Call in kernel mode, before the two below. */
void start_clock(void);
uint64_t nanoseconds(uint64_t ticks);
uint64_t ticks_in(uint64_t nanoseconds);
_Noreturn void fail(const char *why);
void report_number(const char *name, uint64_t value);
/* They are in ticks. */
void report_samples(const uint32_t *samples, unsigned count);

/* A stall of over a second reads as the largest value. */
static inline uint32_t sample(uint64_t ticks)
{
	return ticks > UINT32_MAX ? UINT32_MAX : ticks;
}

/* link.c: the first mailbox, or else the first ivshmem device, whose peers are 0 and 1. */
extern struct link {
	unsigned slot;
	/* Writing `ring` here signals DATA on channel 0. */
	uintptr_t doorbell;
	uint32_t ring;
	/* After open_memory. */
	void *memory;
	size_t memory_size;
	/* Those that queues have rung. */
	uint64_t doorbells;
} link;

/* Sends DATA of channel 0 to `on_data`. */
void open_link(void (*on_data)(struct interrupt_frame *));
/* In place of open_link, for a guest that goes on in user mode. */
void open_memory(void);
/* On all of the memory, as firmware with one channel would. */
void open_queue(struct tq *queue, unsigned side);

/* Fails at a queue's error. */
static inline long check(long result)
{
	if (result < 0)
		fail(tq_strerror(result));
	return result;
}

#endif
