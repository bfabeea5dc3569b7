/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * Messages between two processors that share memory and can interrupt each other.
 * docs/queue.md has the layout and the rules; the crate tandem-queue is the same in Rust.
 *
 * For GCC and Clang, C99 or C++, on a little-endian CPU. It needs memcpy and no
 * other library function. Give it a struct tq_platform, or use tandem_linux.h.
 * A struct tq belongs to one thread at a time. Names with tq__ are private.
 */
#ifndef TANDEM_QUEUE_H
#define TANDEM_QUEUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tandem_queue.h is for little-endian CPUs"
#endif

#define TQ_VERSION 1
/* A timeout or a deadline that never passes. A timeout of 0 never waits. */
#define TQ_FOREVER UINT64_MAX

/* Calls return 0 or one of these. */
enum tq_error {
	TQ_TIMED_OUT = -1,
	/* The other end closed or died. The next call waits for a successor. */
	TQ_PEER_GONE = -2,
	TQ_CORRUPT = -3,
	TQ_VERSION_DIFFERS = -4,
	TQ_SIZE_DIFFERS = -5,
	TQ_BAD_REGION = -6,
	TQ_TOO_LARGE = -7,
	/* From a platform's own calls; errno has the cause. */
	TQ_SYSTEM = -8,
};

/* What an end waits for. tq_arm also accepts TQ_MESSAGE | TQ_ROOM. */
enum tq_want { TQ_MESSAGE = 1, TQ_ROOM = 2 };

enum tq_link_news {
	/* No peer has left, or the system cannot tell. */
	TQ_LINK_QUIET,
	/* The peer has left, and nobody is there now. */
	TQ_LINK_LOST,
	/* The peer has left, and another is there. */
	TQ_LINK_REPLACED,
};

struct tq;

/* What a queue needs of the system. A queue's `context` is for these functions. */
struct tq_platform {
	/* Nanoseconds since any fixed moment. */
	uint64_t (*now)(void);
	/* Interrupts the other end, after all earlier stores. */
	void (*ring)(struct tq *queue);
	/*
	 * Clears the pending doorbells, and reports what has happened to the link. It does not
	 * wait.
	 */
	enum tq_link_news (*collect)(struct tq *queue);
	/*
	 * Waits until a queue has had a doorbell or lost its peer since its last
	 * collect, or until the deadline. It may return early. Nothing else waits.
	 */
	void (*sleep)(struct tq *const *queues, size_t count, uint64_t deadline);
};

enum tq_policy_kind { TQ_ADAPTIVE, TQ_INTERRUPTS, TQ_POLLING };

struct tq_policy {
	enum tq_policy_kind kind;
	/* For TQ_ADAPTIVE: polling starts at this many messages a second, */
	uint32_t poll_start_rate;
	/* and stops after this many nanoseconds without one. */
	uint64_t poll_stop_idle;
};

/* A policy of this kind, with the default rate and idle time. */
static inline struct tq_policy tq_policy_of(enum tq_policy_kind kind)
{
	struct tq_policy policy = { kind, 5000, 500000 };

	return policy;
}

/* Serves many queues in turn, under one policy. Each queue also has one for itself. */
struct tq_poller {
	struct tq_policy policy;
	bool is_polling;
	uint64_t last_event, counted_from, events, events_to_judge;
	size_t turn;
};

/*
 * One side's control block, which only that side writes. `life` is a counter that is odd while the
 * side has the queue open. A side increments a "wish" to ask for one doorbell, at the next message
 * or when room is freed.
 */
struct tq__control {
	uint32_t magic, version, ring_size, life, message_wish, room_wish, unused[26];
	uint32_t tail, unused_too[31];
};

/* One end of a channel. All fields but `context` are private. */
struct tq {
	void *context;
	const struct tq_platform *platform;
	struct tq__control *own, *peer;
	unsigned char *out, *in;
	uint32_t ring_size;
	/* Sending: the next record, the peer's tail as last read, and the first unpublished record. */
	uint32_t head, peer_tail, withheld_at, withheld_tag, reserved, wanted_room;
	/* Receiving: the first record that is not released, and its size once it is seen. */
	uint32_t tail, peeked_size;
	uint32_t granted_message_wish, granted_room_wish, life, peer_life;
	/* is_mourned: we have reported the peer's departure, even if its life word shows none. */
	bool has_reserved, has_freed, is_batching, is_peer_gone, is_mourned;
	uint64_t sent, received, next_link_check;
	struct tq_poller poller;
};

#define TQ__MAGIC 0x514d4454u
#define TQ__HEADER 8u
#define TQ__NOTHING 0u
#define TQ__WRAP 1u
#define TQ__MESSAGE 0x80000000u
/* A special length that fits only when the ring is empty. */
#define TQ__ALL UINT32_MAX
#define TQ__FEWEST_EVENTS 8u
#define TQ__MOST_EVENTS 8192u
#define TQ__WORTHWHILE 16u
#define TQ__STREAM_GAP_NS 512u
#define TQ__GATHER_NS 4000u
#define TQ__AHEAD 256u
#define TQ__SPINS 32u
#define TQ__LINK_CHECK_NS 1000000u

#define TQ__LOAD(word, order) __atomic_load_n(word, __ATOMIC_##order)
#define TQ__STORE(word, value, order) __atomic_store_n(word, value, __ATOMIC_##order)
#define TQ__BARRIER() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static inline const char *tq_strerror(int error)
{
	static const char *const texts[] = {
		"success",
		"the queue's timeout passed",
		"the queue's other end has gone",
		"the queue is corrupt",
		"the queue has another layout version",
		"the queue was set up for another size",
		"a queue needs 640 bytes or more, aligned to 8",
		"the message does not fit",
	};

	return error <= 0 && error >= TQ_TOO_LARGE ? texts[-error] : "a system call failed";
}

/* The rings. */

static inline uint32_t *tq__tag(unsigned char *ring, uint32_t offset)
{
	return (uint32_t *)(void *)(ring + offset);
}

static inline uint32_t tq__record_size(uint32_t length)
{
	return TQ__HEADER + ((length + 7) & ~7u);
}

static inline bool tq__is_record(const struct tq *q, uint32_t offset, uint32_t tag)
{
	if (tag < TQ__MESSAGE)
		return tag == TQ__NOTHING || (tag == TQ__WRAP && offset);
	return offset + tq__record_size(tag - TQ__MESSAGE) < q->ring_size;
}

static inline bool tq__is_tail(const struct tq *q, uint32_t tail)
{
	return tail < q->ring_size && tail % TQ__HEADER == 0;
}

/* Finds the head by walking the records that an earlier sender left. */
static inline int tq__find_head(struct tq *q)
{
	bool has_wrapped = false;

	for (q->head = q->peer_tail; !has_wrapped || q->head < q->peer_tail;) {
		uint32_t tag = TQ__LOAD(tq__tag(q->out, q->head), ACQUIRE);

		if (tag == TQ__NOTHING)
			return 0;
		if (!tq__is_record(q, q->head, tag) || (tag == TQ__WRAP && has_wrapped))
			break;
		has_wrapped |= tag == TQ__WRAP;
		q->head = tag == TQ__WRAP ? 0 : q->head + tq__record_size(tag - TQ__MESSAGE);
	}
	return TQ_CORRUPT;
}

static inline void tq__append(struct tq *q, uint32_t tag, uint32_t next)
{
	/* Clear the next tag, or stale bytes from the previous lap would be read as one. */
	TQ__STORE(tq__tag(q->out, next), TQ__NOTHING, RELAXED);
	if (q->withheld_tag) {
		TQ__STORE(tq__tag(q->out, q->head), tag, RELAXED);
	} else {
		q->withheld_at = q->head;
		q->withheld_tag = tag;
	}
	q->head = next;
#ifdef __x86_64__
	/* Prefetch, or each message's barrier would wait for the line to leave the peer's cache. */
	if (q->peer_tail - next > 2 * TQ__AHEAD)
		__asm__ volatile("prefetchw %c1(%0)" : : "r"(q->out + next), "i"(TQ__AHEAD));
#endif
}

static inline bool tq__fits(struct tq *q, uint32_t length)
{
	if (length == TQ__ALL)
		return q->peer_tail == q->head;
	if (q->peer_tail <= q->head) {
		if (q->head + tq__record_size(length) < q->ring_size)
			return true;
		if (!q->peer_tail)
			return false;
		tq__append(q, TQ__WRAP, 0);
	}
	return q->head + tq__record_size(length) < q->peer_tail;
}

/* tq__make_room and tq__find_message return 0, TQ_CORRUPT, or TQ_TIMED_OUT for "not yet". */
static inline int tq__make_room(struct tq *q, uint32_t length)
{
	uint32_t tail;
	bool is_past_old, is_before_head;

	if (tq__fits(q, length))
		return 0;
	tail = TQ__LOAD(&q->peer->tail, ACQUIRE);
	is_past_old = q->peer_tail <= tail;
	is_before_head = tail <= q->head;
	if (!tq__is_tail(q, tail) ||
	    !(q->peer_tail <= q->head ? is_past_old && is_before_head : is_past_old || is_before_head))
		return TQ_CORRUPT;
	q->peer_tail = tail;
	return tq__fits(q, length) ? 0 : TQ_TIMED_OUT;
}

static inline int tq__find_message(struct tq *q, uint32_t *length)
{
	for (;;) {
		uint32_t tag = TQ__LOAD(tq__tag(q->in, q->tail), ACQUIRE);

		if (tag == TQ__NOTHING)
			return TQ_TIMED_OUT;
		if (!tq__is_record(q, q->tail, tag))
			return TQ_CORRUPT;
		if (tag != TQ__WRAP) {
			*length = tag - TQ__MESSAGE;
			return 0;
		}
		q->tail = q->peeked_size = 0;
		q->has_freed = true;
	}
}

/* Doorbells. */

static inline bool tq__grant(const uint32_t *wish, uint32_t *granted)
{
	uint32_t before = *granted;

	*granted = TQ__LOAD(wish, RELAXED);
	return *granted != before;
}

/*
 * Makes new messages and freed room visible to the peer, and rings if it has asked for a doorbell.
 */
static inline void tq__publish(struct tq *q)
{
	bool has_sent = q->withheld_tag, has_freed = q->has_freed;

	if (!has_sent && !has_freed)
		return;
	if (has_sent)
		TQ__STORE(tq__tag(q->out, q->withheld_at), q->withheld_tag, RELEASE);
	if (has_freed)
		TQ__STORE(&q->own->tail, q->tail, RELEASE);
	q->withheld_tag = 0;
	q->has_freed = false;
	/*
	 * Pairs with the barrier in tq_arm: either we see the peer's wish, or it sees these stores.
	 */
	TQ__BARRIER();
	has_sent = has_sent && tq__grant(&q->peer->message_wish, &q->granted_message_wish);
	has_freed = has_freed && tq__grant(&q->peer->room_wish, &q->granted_room_wish);
	if (has_sent || has_freed)
		q->platform->ring(q);
}

static inline uint32_t tq__opened(uint32_t life)
{
	return (life + 1) | 1;
}

static inline void tq__look_at_peer(struct tq *q, enum tq_link_news news)
{
	uint32_t life = TQ__LOAD(&q->peer->life, ACQUIRE);
	bool is_unchanged = life == q->peer_life, is_successor;

	if (is_unchanged && news == TQ_LINK_QUIET)
		return;
	is_successor = (q->peer_life % 2 == 0 || q->is_mourned) && life == tq__opened(q->peer_life);
	q->peer_life = life;
	q->is_mourned = is_unchanged || news == TQ_LINK_LOST;
	/*
	 * If the word shows only that a successor has opened, there is no new departure. A
	 * lost link means that the successor has gone too.
	 */
	q->is_peer_gone |= !is_successor || news == TQ_LINK_LOST;
}

/*
 * Checks whether the peers have left, for ends that poll. Checking the link may take a system call,
 * so that is done only once a millisecond.
 */
static inline void tq__watch_peers(struct tq *const *queues, size_t count, uint64_t now)
{
	for (size_t i = 0; i < count; i++) {
		struct tq *q = queues[i];
		bool is_due = now >= q->next_link_check;

		if (is_due)
			q->next_link_check = now + TQ__LINK_CHECK_NS;
		tq__look_at_peer(q, is_due ? q->platform->collect(q) : TQ_LINK_QUIET);
	}
}

/* Whether a call that waits for `want` would return at once, perhaps with an error. */
static inline bool tq__is_ready(struct tq *q, unsigned want)
{
	uint32_t length;

	if (q->is_peer_gone || (want & TQ_MESSAGE && tq__find_message(q, &length) != TQ_TIMED_OUT) ||
	    (want & TQ_ROOM && tq__make_room(q, q->wanted_room) != TQ_TIMED_OUT))
		return true;
	/*
	 * The peer may be waiting for records or room that a batch or a wrap has left unpublished.
	 */
	tq__publish(q);
	return false;
}

/*
 * For an event loop of your own: asks for one doorbell, and says whether it is safe to sleep until
 * that comes. Make no other call on this queue before you sleep. TQ_ROOM is room for the last
 * message that found none.
 */
static inline bool tq_arm(struct tq *q, unsigned want)
{
	/*
	 * Clear old doorbells before storing the wish. Afterwards, this could swallow the one we
	 * ask for.
	 */
	tq__look_at_peer(q, q->platform->collect(q));
	if (tq__is_ready(q, want))
		return false;
	if (want & TQ_MESSAGE)
		TQ__STORE(&q->own->message_wish, TQ__LOAD(&q->own->message_wish, RELAXED) + 1, RELAXED);
	if (want & TQ_ROOM)
		TQ__STORE(&q->own->room_wish, TQ__LOAD(&q->own->room_wish, RELAXED) + 1, RELAXED);
	TQ__BARRIER();
	return !tq__is_ready(q, want);
}

/* Waiting. */

static inline void tq_poller_init(struct tq_poller *poller, struct tq_policy policy)
{
	struct tq_poller fresh = { policy, policy.kind == TQ_POLLING, 0, 0, 0, TQ__FEWEST_EVENTS, 0 };

	*poller = fresh;
}

static inline uint64_t tq__times(uint64_t a, uint64_t b)
{
	return __builtin_mul_overflow(a, b, &a) ? UINT64_MAX : a;
}

static inline void tq__stop_after(struct tq_poller *p, uint64_t now, uint64_t idle)
{
	if (p->policy.kind != TQ_ADAPTIVE || !p->is_polling || now - p->last_event < idle)
		return;
	/*
	 * If both ends share a CPU, polling only delays the peer. So after each period of polling
	 * that did not pay, measure for longer before trying again.
	 */
	p->events_to_judge = p->events >= TQ__WORTHWHILE ? TQ__FEWEST_EVENTS : 4 * p->events_to_judge;
	if (p->events_to_judge > TQ__MOST_EVENTS)
		p->events_to_judge = TQ__MOST_EVENTS;
	p->is_polling = false;
	p->events = 0;
	p->counted_from = now;
}

static inline void tq__note(struct tq_poller *p, uint64_t now, uint64_t events)
{
	if (!events)
		return;
	/*
	 * Stop polling if the events were far apart on average, as when this thread was
	 * descheduled.
	 */
	tq__stop_after(p, now, tq__times(p->policy.poll_stop_idle, events));
	p->last_event = now;
	p->events += events;
	if (p->policy.kind == TQ_ADAPTIVE && !p->is_polling && p->events >= p->events_to_judge) {
		p->is_polling = tq__times(p->events, 1000000000) >=
				tq__times(p->policy.poll_start_rate, now - p->counted_from);
		p->events = 0;
		p->counted_from = now;
	}
}

static inline void tq__relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

/* The index of the first ready queue, searching from `turn` and wrapping, or TQ_TIMED_OUT. */
static inline int tq__find_ready(struct tq *const *queues, size_t count, size_t turn, unsigned want)
{
	for (size_t i = 0; i < count; i++, turn++) {
		if (turn >= count)
			turn = 0;
		if (tq__is_ready(queues[turn], want))
			return (int)turn;
	}
	return TQ_TIMED_OUT;
}

static inline int tq__wait(struct tq_poller *p, struct tq *const *queues, size_t count, unsigned want,
			   uint64_t timeout)
{
	const struct tq_platform *platform = queues[0]->platform;
	uint64_t now = platform->now(), since_last = now - p->last_event, sent = 0, received = 0;
	uint64_t deadline = timeout > TQ_FOREVER - now ? TQ_FOREVER : now + timeout;
	uint64_t events, others;

	for (size_t i = 0; i < count; i++) {
		tq__publish(queues[i]);
		sent += queues[i]->sent;
		received += queues[i]->received;
		queues[i]->sent = queues[i]->received = 0;
	}
	events = want == TQ_ROOM ? sent : received;
	others = sent + received - events;
	tq__note(p, now, events);
	/*
	 * Each poll takes the cache line away from the peer and slows it. So in a fast one-way
	 * stream, pause and let work accumulate.
	 */
	if (p->is_polling && !others && events > (want == TQ_MESSAGE) && since_last / TQ__STREAM_GAP_NS < events)
		for (uint64_t start = now; now - start < TQ__GATHER_NS && now < deadline; now = platform->now())
			tq__relax();
	for (; now < deadline; now = platform->now()) {
		size_t armed = 0;

		tq__stop_after(p, now, p->policy.poll_stop_idle);
		if (p->is_polling)
			tq__watch_peers(queues, count, now);
		while (!p->is_polling && armed < count && tq_arm(queues[armed], want))
			armed++;
		if (armed == count)
			platform->sleep(queues, count, deadline);
		for (unsigned looks = p->is_polling ? TQ__SPINS : 1; looks--; tq__relax()) {
			int index = tq__find_ready(queues, count, p->turn, want);

			if (index >= 0)
				return index;
		}
	}
	tq__watch_peers(queues, count, now);
	return tq__find_ready(queues, count, p->turn, want);
}

/* The error for an end that was reported ready, but then found neither a message nor room. */
static inline int tq__why_ready(struct tq *q)
{
	bool is_peer_gone = q->is_peer_gone;

	tq__publish(q);
	q->is_peer_gone = false;
	return is_peer_gone ? TQ_PEER_GONE : TQ_CORRUPT;
}

/*
 * Waits for a queue that has a message or an error, and returns its index. That queue comes last
 * in the next call, so a busy one starves no other. The queues have one platform.
 */
static inline int tq_poller_next(struct tq_poller *p, struct tq *const *queues, size_t count,
				 uint64_t timeout)
{
	int index = tq__find_ready(queues, count, p->turn, TQ_MESSAGE);

	if (index < 0 && count)
		index = tq__wait(p, queues, count, TQ_MESSAGE, timeout);
	if (index < 0)
		return index;
	/*
	 * Check the peers once a round, so that a busy queue cannot hide the death of another's
	 * peer.
	 */
	if ((size_t)index < p->turn)
		tq__watch_peers(queues, count, queues[0]->platform->now());
	p->turn = (size_t)index + 1;
	return index;
}

/* Opening and closing. */

/* The size of each ring, or 0 if the memory cannot hold a queue. */
static inline uint32_t tq__ring_size(const void *memory, size_t size)
{
	if (!memory || (uintptr_t)memory % 8 || size < 640)
		return 0;
	size = (size / 2 - sizeof(struct tq__control)) & ~(size_t)63;
	return size < 1u << 30 ? (uint32_t)size : 1u << 30;
}

static inline int tq__check(const struct tq *q, const struct tq__control *control)
{
	uint32_t magic = TQ__LOAD(&control->magic, ACQUIRE);

	if (magic != TQ__MAGIC)
		return magic ? TQ_CORRUPT : 0;
	if (TQ__LOAD(&control->version, RELAXED) != TQ_VERSION)
		return TQ_VERSION_DIFFERS;
	return TQ__LOAD(&control->ring_size, RELAXED) == q->ring_size ? 0 : TQ_SIZE_DIFFERS;
}

/* Sets how this end waits from now on. The default is adaptive. */
static inline void tq_set_policy(struct tq *q, struct tq_policy policy)
{
	tq_poller_init(&q->poller, policy);
}

/*
 * Takes side 0 or 1 of the queue in `memory`, without waiting for the other. It goes on where the
 * side's last user stopped. Channel n's usual place is the nth eighth of a link's memory.
 */
static inline int tq_open(struct tq *q, void *memory, size_t size, unsigned side,
			  const struct tq_platform *platform, void *context)
{
	struct tq__control *controls = (struct tq__control *)memory;
	int error;

	__builtin_memset(q, 0, sizeof(*q));
	q->ring_size = tq__ring_size(memory, size);
	if (!q->ring_size || side > 1)
		return TQ_BAD_REGION;
	q->platform = platform;
	q->context = context;
	q->own = controls + side;
	q->peer = controls + !side;
	q->out = (unsigned char *)(controls + 2) + side * q->ring_size;
	q->in = (unsigned char *)(controls + 2) + !side * q->ring_size;
	tq_set_policy(q, tq_policy_of(TQ_ADAPTIVE));
	if ((error = tq__check(q, q->own)) || (error = tq__check(q, q->peer)))
		return error;
	TQ__STORE(&q->own->version, TQ_VERSION, RELAXED);
	TQ__STORE(&q->own->ring_size, q->ring_size, RELAXED);
	TQ__STORE(&q->own->magic, TQ__MAGIC, RELEASE);
	/*
	 * Check again after the barrier: if two ends open at once with different layouts, at least
	 * one of them sees the other's.
	 */
	TQ__BARRIER();
	if ((error = tq__check(q, q->peer)))
		return error;

	q->peer_tail = TQ__LOAD(&q->peer->tail, ACQUIRE);
	q->tail = TQ__LOAD(&q->own->tail, ACQUIRE);
	if (!tq__is_tail(q, q->peer_tail) || !tq__is_tail(q, q->tail) || tq__find_head(q))
		return TQ_CORRUPT;
	q->peer_life = TQ__LOAD(&q->peer->life, ACQUIRE);
	q->granted_message_wish = TQ__LOAD(&q->peer->message_wish, ACQUIRE);
	q->granted_room_wish = TQ__LOAD(&q->peer->room_wish, ACQUIRE);
	q->life = tq__opened(TQ__LOAD(&q->own->life, RELAXED));
	TQ__STORE(&q->own->life, q->life, RELEASE);
	platform->ring(q);
	return 0;
}

/* Closes this end. The other end can still receive what it has sent. */
static inline void tq_close(struct tq *q)
{
	tq__publish(q);
	TQ__STORE(&q->own->life, q->life + 1, RELEASE);
	q->platform->ring(q);
}

/* Makes `memory` an empty queue, whatever it held. Neither end may have it open. */
static inline int tq_wipe(void *memory, size_t size)
{
	uint32_t ring_size = tq__ring_size(memory, size), controls = 2 * sizeof(struct tq__control);
	unsigned char *bytes = (unsigned char *)memory;

	if (!ring_size)
		return TQ_BAD_REGION;
	for (uint32_t at = 0; at <= controls; at += 4)
		TQ__STORE(tq__tag(bytes, at), 0, RELEASE);
	TQ__STORE(tq__tag(bytes, controls + ring_size), 0, RELEASE);
	return 0;
}

/* Sending and receiving. Timeouts are in nanoseconds. */

static inline size_t tq_largest_message(const struct tq *q)
{
	return q->ring_size - 2 * TQ__HEADER;
}

static inline int tq__await_room(struct tq *q, uint32_t length, uint64_t timeout)
{
	int error = tq__make_room(q, length);

	if (error != TQ_TIMED_OUT)
		return error;
	q->wanted_room = length;
	if (tq__wait(&q->poller, &q, 1, TQ_ROOM, timeout) < 0)
		return TQ_TIMED_OUT;
	error = tq__make_room(q, length);
	return error == TQ_TIMED_OUT ? tq__why_ready(q) : error;
}

/* Waits until the other end has released every message. */
static inline int tq_drain(struct tq *q, uint64_t timeout)
{
	return tq__await_room(q, TQ__ALL, timeout);
}

/* Waits for room for `length` bytes, to be written at *bytes, which is aligned to 8. */
static inline int tq_reserve(struct tq *q, void **bytes, size_t length, uint64_t timeout)
{
	int error = length > tq_largest_message(q) ? TQ_TOO_LARGE : tq__await_room(q, (uint32_t)length, timeout);

	q->has_reserved = false;
	if (error)
		return error;
	*bytes = q->out + q->head + TQ__HEADER;
	q->reserved = (uint32_t)length;
	q->has_reserved = true;
	return 0;
}

/* Sends the first `length` of the reserved bytes. Do not wait for room in between. */
static inline int tq_commit(struct tq *q, size_t length)
{
	if (!q->has_reserved || length > q->reserved)
		return TQ_TOO_LARGE;
	q->has_reserved = false;
	tq__append(q, TQ__MESSAGE | (uint32_t)length, q->head + tq__record_size((uint32_t)length));
	q->sent++;
	if (!q->is_batching)
		tq__publish(q);
	return 0;
}

/*
 * Waits for a message, which stays the next one until it is released. A hostile
 * peer can change its bytes, so copy what you check.
 */
static inline int tq_peek(struct tq *q, const void **bytes, size_t *length, uint64_t timeout)
{
	uint32_t found = 0;
	int error = tq__find_message(q, &found);

	if (error == TQ_TIMED_OUT) {
		if (tq__wait(&q->poller, &q, 1, TQ_MESSAGE, timeout) < 0)
			return TQ_TIMED_OUT;
		/*
		 * Try again before reporting a departure, so that the peer's last messages are not
		 * lost.
		 */
		error = tq__find_message(q, &found);
	}
	if (error)
		return error == TQ_TIMED_OUT ? tq__why_ready(q) : error;
	*bytes = q->in + q->tail + TQ__HEADER;
	*length = found;
	q->peeked_size = tq__record_size(found);
	return 0;
}

/* Gives the room of the message that tq_peek returned back to the sender. */
static inline void tq_release(struct tq *q)
{
	if (!q->peeked_size)
		return;
	q->tail += q->peeked_size;
	q->peeked_size = 0;
	q->has_freed = true;
	q->received++;
	if (!q->is_batching)
		tq__publish(q);
}

static inline int tq_send(struct tq *q, const void *message, size_t length, uint64_t timeout)
{
	void *slot = NULL;
	int error = tq_reserve(q, &slot, length, timeout);

	if (!error && length)
		__builtin_memcpy(slot, message, length);
	return error ? error : tq_commit(q, length);
}

/* Copies the next message and returns its length. One that does not fit stays in the queue. */
static inline long tq_receive(struct tq *q, void *buffer, size_t size, uint64_t timeout)
{
	const void *message = NULL;
	size_t length = 0;
	int error = tq_peek(q, &message, &length, timeout);

	if (error || length > size)
		return error ? error : TQ_TOO_LARGE;
	if (length)
		__builtin_memcpy(buffer, message, length);
	tq_release(q);
	return (long)length;
}

/*
 * All that is sent and released between these two calls is published in one step, with at most one
 * doorbell. A call that finds no message or no room publishes early, so that the other end can go
 * on.
 */
static inline void tq_begin_batch(struct tq *q)
{
	q->is_batching = true;
}

static inline void tq_end_batch(struct tq *q)
{
	q->is_batching = false;
	tq__publish(q);
}

#endif
