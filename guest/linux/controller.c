// SPDX-License-Identifier: GPL-2.0
/* Registers the device with Linux's mailbox framework, and exports the calls in tandem_mbox.h. */

#include <linux/module.h>

#include "device.h"

static struct tandem_channel *to_channel(struct mbox_chan *chan)
{
	return chan->con_priv;
}

static void finish_ring(struct irq_work *work)
{
	tandem_channel_tx_done(container_of(work, struct tandem_channel, rung));
}

static void report_failure(struct work_struct *work)
{
	struct tandem_channel *ch = container_of(work, struct tandem_channel, report_failure.work);

	guard(spinlock_irqsave)(&ch->lock);
	tandem_channel_report_failures(ch);
}

static int send_data(struct mbox_chan *chan, void *message)
{
	struct tandem_channel *ch = to_channel(chan);

	/*
	 * Returning an error would leave the message in the framework's queue and its sender
	 * blocked, so accept it and report the failure later. The delay of one tick keeps a
	 * client that retries for ever from taking a whole CPU.
	 */
	if (ch->to_fail || READ_ONCE(ch->mbox->is_removed)) {
		if (ch->to_fail)
			ch->to_fail--;
		atomic_set(&ch->tx_state, TANDEM_TX_FAILED);
		schedule_delayed_work(&ch->report_failure, 1);
		return 0;
	}
	atomic_set(&ch->tx_state, TANDEM_TX_SENT);
	if (ch->flags & TANDEM_MBOX_DOORBELL)
		tandem_channel_ring(ch);
	else
		tandem_channel_send(ch, message ? *(u32 *)message : 1);
	/* ivshmem has no TX_DONE, so complete the send ourselves. */
	if (ch->mbox->is_ivshmem)
		irq_work_queue(&ch->rung);
	return 0;
}

static int startup(struct mbox_chan *chan)
{
	struct tandem_channel *ch = to_channel(chan);

	if (READ_ONCE(ch->mbox->is_removed))
		return -ENODEV;
	atomic_set(&ch->tx_state, TANDEM_TX_IDLE);
	ch->to_fail = 0;
	tandem_channel_start(ch);
	return 0;
}

static void shutdown(struct mbox_chan *chan)
{
	struct tandem_channel *ch = to_channel(chan);

	tandem_channel_stop(ch);
	cancel_delayed_work_sync(&ch->report_failure);
}

int tandem_controller_register(struct tandem_mbox *mbox)
{
	static const struct mbox_chan_ops ops = {
		.send_data = send_data,
		.startup = startup,
		.shutdown = shutdown,
	};
	int i, err;

	for (i = 0; i < ARRAY_SIZE(mbox->channels); i++) {
		init_irq_work(&mbox->channels[i].rung, finish_ring);
		INIT_DELAYED_WORK(&mbox->channels[i].report_failure, report_failure);
		mbox->chans[i].con_priv = &mbox->channels[i];
	}
	mbox->controller.dev = &mbox->pdev->dev;
	mbox->controller.ops = &ops;
	mbox->controller.chans = mbox->chans;
	mbox->controller.txdone_irq = true;
	err = mbox_controller_register(&mbox->controller);
	mbox->is_controller_registered = !err;
	return err;
}

/*
 * Lets the controller outlive its PCI device. Unregistering it now would clear each channel's
 * client pointer, which a concurrent mbox_send_message() follows without a lock. So it stays
 * registered until the last channel is put. Freeing a channel reads dev->driver->owner, and a
 * removed device has no driver, hence the placeholder.
 */
void tandem_controller_detach(struct tandem_mbox *mbox)
{
	static struct device_driver driver = { .name = KBUILD_MODNAME, .owner = THIS_MODULE };
	static struct device placeholder = { .init_name = "(removed)", .driver = &driver };

	WRITE_ONCE(mbox->controller.dev, &placeholder);
}

struct mbox_chan *tandem_mbox_get_channel(unsigned int link, unsigned int channel,
					  unsigned int flags)
{
	struct tandem_mbox *mbox;
	int err;

	if (flags & ~(TANDEM_MBOX_DOORBELL | TANDEM_MBOX_QUIET) || flags == TANDEM_MBOX_QUIET)
		return ERR_PTR(-EINVAL);
	guard(mutex)(&tandem_lock);
	mbox = tandem_find(link);
	if (!mbox)
		return ERR_PTR(-ENODEV);
	err = tandem_channel_claim(mbox, channel, flags);
	if (err)
		return ERR_PTR(err);
	kref_get(&mbox->ref);
	return &mbox->chans[channel];
}
EXPORT_SYMBOL_GPL(tandem_mbox_get_channel);

int tandem_mbox_bind_client(struct mbox_chan *chan, struct mbox_client *client)
{
	guard(mutex)(&tandem_lock);
	return to_channel(chan)->mbox->is_removed ? -ENODEV : mbox_bind_client(chan, client);
}
EXPORT_SYMBOL_GPL(tandem_mbox_bind_client);

void tandem_mbox_ring(struct mbox_chan *chan)
{
	/* tandem_disconnect() sets the flag and then takes this lock, so the registers stay mapped. */
	guard(spinlock_irqsave)(&chan->lock);
	if (!READ_ONCE(to_channel(chan)->mbox->is_removed))
		tandem_channel_ring(to_channel(chan));
}
EXPORT_SYMBOL_GPL(tandem_mbox_ring);

void tandem_mbox_put_channel(struct mbox_chan *chan)
{
	struct tandem_channel *ch = to_channel(chan);

	guard(mutex)(&tandem_lock);
	mbox_free_channel(chan);
	ch->claimed = false;
	tandem_put(ch->mbox);
}
EXPORT_SYMBOL_GPL(tandem_mbox_put_channel);

struct device *tandem_mbox_device(struct mbox_chan *chan)
{
	return &to_channel(chan)->mbox->pdev->dev;
}
EXPORT_SYMBOL_GPL(tandem_mbox_device);

u16 tandem_mbox_own_id(struct mbox_chan *chan)
{
	return to_channel(chan)->mbox->id;
}
EXPORT_SYMBOL_GPL(tandem_mbox_own_id);

u16 tandem_mbox_peer_id(struct mbox_chan *chan)
{
	return READ_ONCE(to_channel(chan)->mbox->peer);
}
EXPORT_SYMBOL_GPL(tandem_mbox_peer_id);

bool tandem_mbox_peer_attached(struct mbox_chan *chan)
{
	return TANDEM_LINK_ATTACHED(READ_ONCE(to_channel(chan)->mbox->link));
}
EXPORT_SYMBOL_GPL(tandem_mbox_peer_attached);

bool tandem_mbox_device_removed(struct mbox_chan *chan)
{
	return READ_ONCE(to_channel(chan)->mbox->is_removed);
}
EXPORT_SYMBOL_GPL(tandem_mbox_device_removed);

int tandem_mbox_register_notifier(struct mbox_chan *chan, struct notifier_block *nb)
{
	return atomic_notifier_chain_register(&to_channel(chan)->mbox->notifiers, nb);
}
EXPORT_SYMBOL_GPL(tandem_mbox_register_notifier);

int tandem_mbox_unregister_notifier(struct mbox_chan *chan, struct notifier_block *nb)
{
	return atomic_notifier_chain_unregister(&to_channel(chan)->mbox->notifiers, nb);
}
EXPORT_SYMBOL_GPL(tandem_mbox_unregister_notifier);
