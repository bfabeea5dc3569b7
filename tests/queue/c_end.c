/* tandem_queue.h as functions that Rust can call. c_end.rs is the other half. */
#include <stdlib.h>

#include "tandem_queue.h"

int c_open(struct tq **q, void *memory, size_t size, unsigned side, const struct tq_platform *platform,
	   void *context)
{
	int error = tq_open(*q = malloc(sizeof(**q)), memory, size, side, platform, context);

	if (error)
		free(*q);
	return error;
}

void c_close(struct tq *q, bool is_orderly)
{
	if (is_orderly)
		tq_close(q);
	free(q);
}

void c_set_policy(struct tq *q, enum tq_policy_kind kind, uint32_t rate, uint64_t idle)
{
	tq_set_policy(q, (struct tq_policy){ kind, rate, idle });
}

int c_send(struct tq *q, const void *message, size_t length, uint64_t timeout)
{
	return tq_send(q, message, length, timeout);
}

long c_receive(struct tq *q, void *buffer, size_t size, uint64_t timeout)
{
	return tq_receive(q, buffer, size, timeout);
}

int c_drain(struct tq *q, uint64_t timeout)
{
	return tq_drain(q, timeout);
}

void c_set_batching(struct tq *q, bool is_batching)
{
	is_batching ? tq_begin_batch(q) : tq_end_batch(q);
}

bool c_arm(struct tq *q, unsigned want)
{
	return tq_arm(q, want);
}

int c_wipe(void *memory, size_t size)
{
	return tq_wipe(memory, size);
}

/* Takes `count` messages with a poller, and notes which queue each came from. */
int c_serve(struct tq *const *queues, size_t queue_count, int *order, size_t count)
{
	struct tq_poller poller;
	char buffer[64];

	tq_poller_init(&poller, tq_policy_of(TQ_ADAPTIVE));
	for (; count--; order++) {
		*order = tq_poller_next(&poller, queues, queue_count, 0);
		if (*order < 0 || tq_receive(queues[*order], buffer, sizeof(buffer), 0) < 0)
			return -1;
	}
	return 0;
}

struct tq_policy c_default_policy(void)
{
	return tq_policy_of(TQ_ADAPTIVE);
}
