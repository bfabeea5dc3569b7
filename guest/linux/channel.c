// SPDX-License-Identifier: GPL-2.0
/* Rings doorbells and handles interrupts, whether a kernel client or a program owns the channel. */

#include <linux/interrupt.h>
#include <linux/module.h>

#include "device.h"

/* Port I/O is cheaper than MMIO, because KVM has to decode the instruction behind an MMIO exit. */
static bool port_doorbells = true;
module_param(port_doorbells, bool, 0644);
MODULE_PARM_DESC(port_doorbells, "ring through ports, not through memory (default Y)");

static void write_doorbell(struct tandem_mbox *mbox, unsigned int offset)
{
	iowrite32(1, ((READ_ONCE(port_doorbells) ? mbox->port_doorbells : NULL) ?: mbox->doorbells) + offset);
}

/* Sends TX_DONE and returns the message word. */
static u32 acknowledge(struct tandem_channel *ch)
{
	struct tandem_mbox *mbox = ch->mbox;
	u32 word = 1;

	if (!(ch->flags & TANDEM_MBOX_DOORBELL)) {
		if (!mbox->words)
			return readl(mbox->regs + TANDEM_DATA(ch->index));
		/* The peer may overwrite the word as soon as it has TX_DONE. */
		word = virt_load_acquire(&mbox->words[!mbox->id][ch->index]);
	}
	write_doorbell(mbox, TANDEM_DOORBELL_ACK(ch->index));
	return word;
}

static void receive_data(struct tandem_channel *ch)
{
	struct tandem_mbox *mbox = ch->mbox;
	u32 word = 1;

	guard(spinlock_irqsave)(&ch->lock);
	/* The framework does not check that a channel has a client, so keep the event for later. */
	if (!ch->bound) {
		ch->missed = true;
		return;
	}
	ch->missed = false;
	/* With one vector, even a quiet channel must acknowledge, to clear its ISTATUS bit. */
	if (!mbox->is_ivshmem && (!ch->is_quiet || mbox->vectors == 1))
		word = acknowledge(ch);
	if (ch->user)
		tandem_user_data(ch);
	else
		mbox_chan_received_data(&mbox->chans[ch->index], &word);
}

/* Completes the message that was sent. If there is none, the TX_DONE is stale and is ignored. */
void tandem_channel_tx_done(struct tandem_channel *ch)
{
	guard(spinlock_irqsave)(&ch->lock);
	if (ch->user)
		tandem_user_tx_done(ch);
	else if (ch->bound &&
		 atomic_cmpxchg(&ch->tx_state, TANDEM_TX_SENT, TANDEM_TX_IDLE) == TANDEM_TX_SENT)
		mbox_chan_txdone(&ch->mbox->chans[ch->index], 0);
}

/*
 * Tells the client of its failed messages. Each report makes the framework pass the next queued
 * message to send_data(), which may fail it too. The loop covers the active message and one full
 * queue and no more, because a client may answer every failure by sending again.
 *
 * Call with ch->lock held.
 */
void tandem_channel_report_failures(struct tandem_channel *ch)
{
	int error = READ_ONCE(ch->mbox->is_removed) ? -ENODEV : -ECONNRESET;
	int i;

	for (i = 0; ch->bound && i < 1 + MBOX_TX_QUEUE_LEN; i++) {
		if (atomic_cmpxchg(&ch->tx_state, TANDEM_TX_FAILED, TANDEM_TX_IDLE) != TANDEM_TX_FAILED)
			break;
		mbox_chan_txdone(&ch->mbox->chans[ch->index], error);
	}
}

/*
 * Fails a kernel client's active message and those that are queued behind it now. The framework
 * has no call to empty its queue, so send_data() is told how many messages to fail. What the
 * client sends from its callbacks meanwhile queues up behind those, and goes to the next peer.
 */
static void fail_messages(struct tandem_channel *ch)
{
	struct mbox_chan *chan = &ch->mbox->chans[ch->index];

	guard(spinlock_irqsave)(&ch->lock);
	if (!ch->bound || ch->user)
		return;
	scoped_guard(spinlock, &chan->lock) {
		ch->to_fail = chan->msg_count;
		atomic_cmpxchg(&ch->tx_state, TANDEM_TX_SENT, TANDEM_TX_FAILED);
	}
	tandem_channel_report_failures(ch);
}

static void report_peer_lost(struct tandem_mbox *mbox)
{
	int i;

	for (i = 0; i < mbox->controller.num_chans; i++)
		fail_messages(&mbox->channels[i]);
	atomic_notifier_call_chain(&mbox->notifiers, TANDEM_MBOX_PEER_LOST, NULL);
}

static void check_link(struct tandem_mbox *mbox)
{
	u32 old = mbox->link, new = readl(mbox->regs + TANDEM_LINK);
	u16 arrivals = TANDEM_LINK_COUNT(new) - TANDEM_LINK_COUNT(old);

	if (new == old)
		return;
	WRITE_ONCE(mbox->link, new);
	/*
	 * One interrupt can stand for several changes. A peer has left if more have been here
	 * than are here now. A mere arrival fails nothing, because the mailbox delivers to the
	 * new peer what was sent while there was none.
	 */
	if (TANDEM_LINK_ATTACHED(old) + arrivals > TANDEM_LINK_ATTACHED(new)) {
		dev_info(&mbox->pdev->dev, "the peer left\n");
		report_peer_lost(mbox);
	}
	if (TANDEM_LINK_ATTACHED(new)) {
		dev_info(&mbox->pdev->dev, "a peer attached\n");
		atomic_notifier_call_chain(&mbox->notifiers, TANDEM_MBOX_PEER_ATTACHED, NULL);
	}
}

static irqreturn_t data_irq(int irq, void *ch)
{
	receive_data(ch);
	return IRQ_HANDLED;
}

static irqreturn_t tx_done_irq(int irq, void *ch)
{
	tandem_channel_tx_done(ch);
	return IRQ_HANDLED;
}

static irqreturn_t link_irq(int irq, void *mbox)
{
	check_link(mbox);
	return IRQ_HANDLED;
}

/* In mode `simple` all events share one vector, so read the status registers to find them. */
static irqreturn_t shared_irq(int irq, void *data)
{
	struct tandem_mbox *mbox = data;
	unsigned long waiting;
	unsigned int i;

	guard(spinlock_irqsave)(&mbox->status_lock);
	check_link(mbox);
	waiting = readl(mbox->regs + TANDEM_TXDONE);
	for_each_set_bit(i, &waiting, TANDEM_CHANNELS)
		tandem_channel_tx_done(&mbox->channels[i]);
	waiting = readl(mbox->regs + TANDEM_ISTATUS);
	for_each_set_bit(i, &waiting, TANDEM_CHANNELS)
		receive_data(&mbox->channels[i]);
	return IRQ_HANDLED;
}

static int request_vector(struct tandem_mbox *mbox, unsigned int vector, irq_handler_t handler,
			  void *data, const char *event, int channel)
{
	struct device *dev = &mbox->pdev->dev;
	const char *name = channel < 0 ?
		devm_kasprintf(dev, GFP_KERNEL, "tandem-%s", event) :
		devm_kasprintf(dev, GFP_KERNEL, "tandem-%s%d", event, channel);

	if (!name)
		return -ENOMEM;
	return devm_request_irq(dev, pci_irq_vector(mbox->pdev, vector), handler, 0, name, data);
}

int tandem_request_vectors(struct tandem_mbox *mbox)
{
	int i, err;

	err = pci_alloc_irq_vectors(mbox->pdev, mbox->vectors, mbox->vectors, PCI_IRQ_MSIX);
	if (err < 0)
		return err;
	if (mbox->is_ivshmem) {
		for (i = 0, err = 0; i < mbox->vectors && !err; i++)
			err = request_vector(mbox, i, data_irq, &mbox->channels[i], "data", i);
		return err;
	}
	if (mbox->vectors == 1)
		return request_vector(mbox, 0, shared_irq, mbox, "events", -1);
	for (i = 0; i < TANDEM_CHANNELS; i++) {
		struct tandem_channel *ch = &mbox->channels[i];

		err = request_vector(mbox, TANDEM_VECTOR_DATA(i), data_irq, ch, "data", i) ?:
		      request_vector(mbox, TANDEM_VECTOR_TX_DONE(i), tx_done_irq, ch, "txdone", i);
		if (err)
			return err;
	}
	return request_vector(mbox, TANDEM_VECTOR_LINK, link_irq, mbox, "link", -1);
}

/*
 * Silences a device that is being removed, and tells its clients. Once this returns, nothing that
 * a kernel client does touches the device's registers, which are about to be unmapped.
 *
 * Call with tandem_lock held.
 */
void tandem_disconnect(struct tandem_mbox *mbox)
{
	int i;

	scoped_guard(mutex, &mbox->ien_lock) {
		WRITE_ONCE(mbox->is_removed, true);
		if (!mbox->is_ivshmem)
			writel(0, mbox->regs + TANDEM_IEN);
	}
	/* Wait for senders that read the flag before it was set. They ring with this lock held. */
	for (i = 0; i < mbox->controller.num_chans; i++) {
		spin_lock_irq(&mbox->chans[i].lock);
		spin_unlock_irq(&mbox->chans[i].lock);
	}
	/* This waits for running handlers, so no message or arrival is reported after the loss. */
	for (i = 0; i < mbox->vectors; i++)
		disable_irq(pci_irq_vector(mbox->pdev, i));
	/* Notifiers expect interrupts to be off, as they are in a handler. */
	guard(spinlock_irqsave)(&mbox->status_lock);
	WRITE_ONCE(mbox->link, 0);
	report_peer_lost(mbox);
}

/* Call with tandem_lock held. */
int tandem_channel_claim(struct tandem_mbox *mbox, unsigned int channel, unsigned int flags)
{
	if (channel >= mbox->controller.num_chans || (mbox->is_ivshmem && !flags))
		return -EINVAL;
	if (mbox->channels[channel].claimed)
		return -EBUSY;
	mbox->channels[channel].claimed = true;
	mbox->channels[channel].flags = flags;
	mbox->channels[channel].is_quiet = flags & TANDEM_MBOX_QUIET;
	return 0;
}

/*
 * Masks a mailbox channel while it has no owner, so that the device holds its events. ivshmem has
 * no such mask, and receive_data() records the event in `missed` instead.
 */
static void set_bound(struct tandem_channel *ch, bool bound)
{
	struct tandem_mbox *mbox = ch->mbox;

	scoped_guard(spinlock_irqsave, &ch->lock)
		ch->bound = bound;
	if (mbox->is_ivshmem) {
		irq_work_sync(&ch->rung);
		return;
	}
	guard(mutex)(&mbox->ien_lock);
	if (mbox->is_removed)
		return;
	mbox->ien = bound ? mbox->ien | BIT(ch->index) : mbox->ien & ~BIT(ch->index);
	writel(mbox->ien, mbox->regs + TANDEM_IEN);
}

/* Starts delivering events. Those that were waiting arrive during this call, or just after it. */
void tandem_channel_start(struct tandem_channel *ch)
{
	set_bound(ch, true);
	if (!ch->mbox->is_ivshmem && ch->mbox->vectors == 1)
		shared_irq(0, ch->mbox);
	else if (READ_ONCE(ch->missed))
		receive_data(ch);
}

void tandem_channel_stop(struct tandem_channel *ch)
{
	set_bound(ch, false);
}

void tandem_channel_send(struct tandem_channel *ch, u32 word)
{
	struct tandem_mbox *mbox = ch->mbox;

	if (mbox->words) {
		WRITE_ONCE(mbox->words[mbox->id][ch->index], word);
		tandem_channel_ring(ch);
	} else {
		writel(word, mbox->regs + TANDEM_DATA(ch->index));
	}
}

void tandem_channel_ring(struct tandem_channel *ch)
{
	struct tandem_mbox *mbox = ch->mbox;

	if (mbox->is_ivshmem)
		writel(IVSHMEM_RING((u32)READ_ONCE(mbox->peer), ch->index), mbox->regs + IVSHMEM_DOORBELL);
	else
		write_doorbell(mbox, TANDEM_DOORBELL_DATA(ch->index));
}
