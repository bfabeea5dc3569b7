/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* A queue for a Linux program, through /dev/tandemN. Define _GNU_SOURCE before any #include. */
#ifndef TANDEM_LINUX_H
#define TANDEM_LINUX_H

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tandem_ioctl.h"
#include "tandem_queue.h"

/* An open queue. The struct must not be moved or copied while it is open. */
struct tq_linux {
	struct tq queue;
	/* Readable after a doorbell or a change of the link: give it to epoll, and see tq_arm. */
	int fd;
	/* The rest is private. */
	void *doorbells, *mapping;
	size_t mapped, size;
	unsigned char *memory;
	struct tandem_claim claim;
};

static inline uint64_t tq__linux_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline void tq__linux_ring(struct tq *queue)
{
	struct tq_linux *end = (struct tq_linux *)queue->context;

	TQ__BARRIER();
	((volatile uint32_t *)end->doorbells)[end->claim.ring_offset / 4] = end->claim.ring_value;
}

static inline enum tq_link_news tq__linux_collect(struct tq *queue)
{
	struct tandem_events events;

	if (read(((struct tq_linux *)queue->context)->fd, &events, sizeof(events)) < 0 ||
	    !(events.link & TANDEM_LINK_HAS_LOST_PEER))
		return TQ_LINK_QUIET;
	return events.link & TANDEM_LINK_IS_ATTACHED ? TQ_LINK_REPLACED : TQ_LINK_LOST;
}

static inline void tq__linux_sleep(struct tq *const *queues, size_t count, uint64_t deadline)
{
	struct pollfd fds[count];
	struct timespec left = { 0, 0 };
	uint64_t now = deadline == TQ_FOREVER ? deadline : tq__linux_now();

	for (size_t i = 0; i < count; i++) {
		fds[i].fd = ((struct tq_linux *)queues[i]->context)->fd;
		fds[i].events = POLLIN;
	}
	if (now < deadline) {
		left.tv_sec = (time_t)((deadline - now) / 1000000000);
		left.tv_nsec = (long)((deadline - now) % 1000000000);
	}
	ppoll(fds, count, deadline == TQ_FOREVER ? NULL : &left, NULL);
}

static inline int tq__linux_let_go(struct tq_linux *end, int error)
{
	int cause = errno;

	if (end->mapping != MAP_FAILED)
		munmap(end->mapping, end->mapped);
	if (end->doorbells != MAP_FAILED)
		munmap(end->doorbells, TANDEM_MAP_MEMORY);
	if (end->fd >= 0)
		close(end->fd);
	errno = cause;
	return error;
}

/* Claims the channel and maps its eighth of the memory. Returns the side. */
static inline int tq__linux_take(struct tq_linux *end, const char *device, unsigned channel)
{
	struct tandem_info info;
	uint64_t start, within;

	end->doorbells = end->mapping = MAP_FAILED;
	end->fd = open(device, O_RDWR | O_NONBLOCK | O_CLOEXEC);
	if (end->fd < 0 || ioctl(end->fd, TANDEM_IOCTL_INFO, &info))
		return tq__linux_let_go(end, TQ_SYSTEM);
	end->size = info.memory_size / 8;
	start = channel * (uint64_t)end->size;
	within = start % TANDEM_MAP_MEMORY;
	end->claim.channel = channel;
	end->claim.flags = TANDEM_CLAIM_QUIET | TANDEM_CLAIM_LIFE;
	end->claim.life_offset =
		start + info.side * sizeof(struct tq__control) + offsetof(struct tq__control, life);
	if (ioctl(end->fd, TANDEM_IOCTL_CLAIM, &end->claim))
		return tq__linux_let_go(end, TQ_SYSTEM);
	end->mapped = within + end->size;
	end->mapping = mmap(NULL, end->mapped, PROT_READ | PROT_WRITE, MAP_SHARED, end->fd,
			    (off_t)(TANDEM_MAP_MEMORY + start - within));
	end->doorbells = mmap(NULL, TANDEM_MAP_MEMORY, PROT_WRITE, MAP_SHARED, end->fd, TANDEM_MAP_DOORBELLS);
	if (end->mapping == MAP_FAILED || end->doorbells == MAP_FAILED)
		return tq__linux_let_go(end, TQ_SYSTEM);
	end->memory = (unsigned char *)end->mapping + within;
	return (int)info.side;
}

/* Opens channel 0 to 7 of a device such as "/dev/tandem0". Then use &end->queue. */
static inline int tq_linux_open(struct tq_linux *end, const char *device, unsigned channel)
{
	static const struct tq_platform platform = { tq__linux_now, tq__linux_ring, tq__linux_collect,
						     tq__linux_sleep };
	int side = tq__linux_take(end, device, channel), error;

	if (side < 0)
		return side;
	error = tq_open(&end->queue, end->memory, end->size, (unsigned)side, &platform, end);
	return error ? tq__linux_let_go(end, error) : 0;
}

/* Closes the queue. If the program is killed, the driver closes it instead. */
static inline void tq_linux_close(struct tq_linux *end)
{
	tq_close(&end->queue);
	tq__linux_let_go(end, 0);
}

/* Empties a channel's queue, as tq_wipe does. Neither end may have it open. */
static inline int tq_linux_wipe(const char *device, unsigned channel)
{
	struct tq_linux end;
	int side = tq__linux_take(&end, device, channel);

	return side < 0 ? side : tq__linux_let_go(&end, tq_wipe(end.memory, end.size));
}

#endif
