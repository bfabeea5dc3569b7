/* What the probe and the benchmarks' guest share: options, the link, and reports. */
#ifndef PROBE_H
#define PROBE_H

#include "kit.h"

#define DATA_VECTOR 0x40

/* report.c: the command line, and lines that begin with "pingpong: ". */
/*
 * Finds the command line, and skips to the first word that contains `first`. That shortens later
 * searches, which are slow on a software KVM.
 */
void read_options(const void *boot_info, const char *first);
/* What follows `prefix` on the command line, or NULL. */
const char *option(const char *prefix);
uint64_t number_option(const char *prefix, uint64_t otherwise);
void report_number(const char *name, uint64_t value);
/* Takes samples in TSC ticks, and prints them in nanoseconds. */
void report_samples(const uint32_t *samples, unsigned count);

/* Narrows a time to 32 bits. A longer stall, of a second or more, becomes the largest value. */
static inline uint32_t sample(uint64_t ticks)
{
	return ticks > UINT32_MAX ? UINT32_MAX : ticks;
}

/* link.c: the first mailbox, or else the first ivshmem device, whose peers are 0 and 1. */
extern struct link {
	unsigned slot;
	/* It signals DATA on channel 0. */
	struct doorbell doorbell;
	/* The shared memory. open_memory sets these two. */
	void *memory;
	size_t memory_size;
} link;

/* Opens the link, with `on_data` as the handler of channel 0's DATA interrupt. */
void open_link(void (*on_data)(struct interrupt_frame *));
/*
 * With the option `pingpong_greet`, rings each second until the handler sets `answered`. QEMU starts its guest before it
 * has heard of the other peers, and drops a doorbell to a peer that it does not know.
 */
void greet(volatile bool *answered);
/* Opens the link and its memory. A guest that goes on in user mode calls this, not open_link. */
void open_memory(void);
/* Opens a queue on all of the shared memory, as firmware with one channel would. */
void open_queue(struct tq *queue, unsigned side);

/* Ends the guest if `result` is a queue error. */
static inline long check(long result)
{
	if (result < 0)
		fail(tq_strerror(result));
	return result;
}

#endif
