// SPDX-License-Identifier: GPL-2.0
/*
 * Keeps two mbox_pp modules from answering each other's answers.
 *
 * A ping and an answer are the same doorbell. A module that has forgotten its ping, because it
 * was reloaded or its guest rebooted, takes the answer for a ping and answers it, and so does its
 * peer. Nothing in the messages can prevent that, since ivshmem's doorbells carry no word.
 *
 * So a module marks every 256th answer, by storing a word in the shared memory before it rings.
 * A module that finds a mark with a message that it did not ask for drops the message, which ends
 * the loop. Peers that know nothing of marks see the same doorbells as ever.
 *
 * The memory belongs to others. Marks go into a cache line that the queue's layout leaves
 * unused, only while nothing else is stored there, and are set back to zero. If a program keeps
 * data in that line, we leave it alone and limit the number of answers instead.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/io.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/workqueue.h>

#include "loop_guard.h"
#include "tandem_mbox.h"
#include "tandem_regs.h"

/* The last cache line of the first queue control block. A mark's slot depends on its recipient. */
#define SLOTS_OFFSET 192
#define SLOTS 8
/* "MBPP" in a mark's low half. The high half has the recipient's ID and the channel. */
#define MARK_MAGIC 0x5050424d

#define MARK_INTERVAL 256
/*
 * How many answers a mark stays for. With several stray messages under way, our next one can
 * arrive before the peer has looked at the mark.
 */
#define MARK_LIFETIME 4
/* The shortest silence after which the slots are unmapped. */
#define LINGER (HZ / 10)

/* More than the longest exchange of this module or of the probe guest. */
static unsigned int max_unmarked_answers = 1 << 20;
module_param(max_unmarked_answers, uint, 0644);
MODULE_PARM_DESC(max_unmarked_answers,
		 "answers in a row while no mark can be stored; 0 for no limit (default 1048576)");

/* Guards `state`. It is held from storing a mark to ringing, so that no ping comes between. */
static DEFINE_SPINLOCK(lock);
static struct {
	struct mbox_chan *chan;
	unsigned int channel;
	int (*send)(void);
	/* NULL while the slots are not mapped. */
	u64 *slots;
	/* An answer waits for update_mapping() to map the slots. */
	bool is_answer_deferred;
	bool is_stopped;
	/* The mark that we have stored, or 0. */
	u64 mark;
	unsigned int answers;
	unsigned int unmarked_answers;
	/* In jiffies. */
	unsigned long last_message, unmap_at;
} state;

/*
 * The slots are mapped only while we are answering. x86 allows a page one memory type at a time,
 * so a lasting cacheable mapping would make everyone else's ioremap() of the BAR fail.
 */
static void *mapping;
static void update_mapping(struct work_struct *work);
static DECLARE_DELAYED_WORK(mapping_work, update_mapping);

static u64 mark_for(u16 recipient)
{
	return (u64)state.channel << 48 | (u64)recipient << 32 | MARK_MAGIC;
}

static u64 *slot_of(u64 mark)
{
	return &state.slots[upper_32_bits(mark) % SLOTS];
}

/* Returns whether the mark was there. Anything else in its slot is left alone. */
static bool erase(u64 mark)
{
	return READ_ONCE(*slot_of(mark)) == mark && cmpxchg64(slot_of(mark), mark, 0) == mark;
}

static bool take_peers_mark(void)
{
	return state.slots && erase(mark_for(tandem_mbox_own_id(state.chan)));
}

static void withdraw_mark(void)
{
	if (state.mark)
		erase(state.mark);
	state.mark = 0;
}

static bool is_free(u64 slot)
{
	return !slot || lower_32_bits(slot) == MARK_MAGIC;
}

static void store_mark(void)
{
	u64 mark, old;
	int i;

	if (!state.slots)
		return;
	/* Beside a program's data, a zero is probably data too. */
	for (i = 0; i < SLOTS; i++)
		if (!is_free(READ_ONCE(state.slots[i])))
			return;
	mark = mark_for(tandem_mbox_peer_id(state.chan));
	old = READ_ONCE(*slot_of(mark));
	if (is_free(old) && cmpxchg64(slot_of(mark), old, mark) == old) {
		state.mark = mark;
		state.unmarked_answers = 0;
	}
}

static void stop_using_slots(void)
{
	withdraw_mark();
	state.slots = NULL;
}

static void unmap(void)
{
	if (mapping)
		memunmap(mapping);
	mapping = NULL;
}

/* Maps the slots for a deferred answer, and unmaps them once the peer has gone silent. */
static void update_mapping(struct work_struct *work)
{
	struct pci_dev *pdev = to_pci_dev(tandem_mbox_device(state.chan));
	phys_addr_t memory = pci_resource_start(pdev, TANDEM_BAR_SHM);

	if (!mapping && memory && READ_ONCE(state.is_answer_deferred))
		mapping = memremap(memory + SLOTS_OFFSET, SLOTS * sizeof(u64), MEMREMAP_WB);
	scoped_guard(spinlock_irqsave, &lock) {
		if (state.is_answer_deferred) {
			state.is_answer_deferred = false;
			state.slots = mapping;
			/* A mark of unknown age may be from a peer that has died since. */
			take_peers_mark();
			store_mark();
			state.send();
		}
		if (state.slots && time_before(jiffies, state.unmap_at)) {
			schedule_delayed_work(&mapping_work, LINGER);
			return;
		}
		stop_using_slots();
	}
	unmap();
}

static void note_message(void)
{
	unsigned long now = jiffies, gap = now - state.last_message;

	state.last_message = now;
	/* On a slow link, the mapping and our mark must last until the next message. */
	state.unmap_at = now + LINGER + 2 * gap;
	if (gap > HZ)
		state.unmarked_answers = 0;
}

void loop_guard_answer(void)
{
	unsigned int limit = READ_ONCE(max_unmarked_answers), phase;

	guard(spinlock_irqsave)(&lock);
	note_message();
	if (take_peers_mark()) {
		pr_info_ratelimited("dropped a message: it was the peer's answer, and no ping\n");
		return;
	}
	if (limit && ++state.unmarked_answers > limit) {
		state.unmarked_answers = 0;
		pr_warn_ratelimited("dropped a message: %u answers in a row is max_unmarked_answers\n", limit);
		return;
	}
	phase = ++state.answers % MARK_INTERVAL;
	if (phase == MARK_LIFETIME)
		withdraw_mark();
	if (phase == 0 && !state.slots && !state.is_answer_deferred && !state.is_stopped) {
		/* Mapping sleeps. The answer waits for it, or the loop could starve the worker. */
		state.is_answer_deferred = true;
		mod_delayed_work(system_wq, &mapping_work, 0);
		return;
	}
	if (phase == 0)
		store_mark();
	state.send();
}

void loop_guard_got_answer(void)
{
	guard(spinlock_irqsave)(&lock);
	/* Left there, the mark would make us drop the peer's next ping. */
	take_peers_mark();
}

void loop_guard_before_ping(void)
{
	guard(spinlock_irqsave)(&lock);
	/* The ping takes the place of a deferred answer. */
	state.is_answer_deferred = false;
	state.unmarked_answers = 0;
	withdraw_mark();
}

void loop_guard_device_removed(void)
{
	guard(spinlock_irqsave)(&lock);
	state.is_answer_deferred = false;
	stop_using_slots();
}

void loop_guard_start(struct mbox_chan *chan, unsigned int channel, int (*send)(void))
{
	state = (typeof(state)){
		.chan = chan,
		.channel = channel,
		.send = send,
		.last_message = jiffies,
	};
}

void loop_guard_stop(void)
{
	scoped_guard(spinlock_irqsave, &lock) {
		state.is_stopped = true;
		stop_using_slots();
		/* The message has been acknowledged, so the peer counts on its answer. */
		if (state.is_answer_deferred)
			state.send();
		state.is_answer_deferred = false;
	}
	cancel_delayed_work_sync(&mapping_work);
	unmap();
}
