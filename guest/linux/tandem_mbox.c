// SPDX-License-Identifier: GPL-2.0
/*
 * Tandem's PCI mailbox, and ivshmem, as controllers of Linux's mailbox framework.
 * On ivshmem a channel is a vector, and nothing acknowledges a doorbell.
 */

#include <linux/interrupt.h>
#include <linux/irq_work.h>
#include <linux/kref.h>
#include <linux/mailbox_controller.h>
#include <linux/module.h>
#include <linux/pci.h>

#include "ivshmem_regs.h"
#include "tandem_mbox.h"
#include "tandem_regs.h"

struct tandem_channel {
	struct tandem_mbox *mbox;
	unsigned int index;
	unsigned int flags;
	/* Guarded by mailboxes_lock. */
	bool claimed;
	/* Held across the client's callbacks, so that shutdown waits for them. */
	spinlock_t lock;
	bool bound;
	/* A DATA interrupt came as the client left; the next client gets it. */
	bool missed;
	atomic_t in_flight;
	/* Ends an ivshmem send; the framework forbids that within send_data. */
	struct irq_work rung;
};

struct tandem_mbox {
	/* Clients hold their channels past the device's removal. */
	struct kref ref;
	struct list_head node;
	struct pci_dev *pdev;
	void __iomem *regs;
	void __iomem *doorbells;
	unsigned int vectors;
	bool is_ivshmem;
	/* The ivshmem peer that sends go to. */
	u16 peer;
	/* Makes one step of reading status and acting on it. */
	spinlock_t status_lock;
	u32 link;
	struct atomic_notifier_head notifiers;
	struct mutex ien_lock;
	u32 ien;
	struct mbox_controller controller;
	struct mbox_chan chans[IVSHMEM_MAX_VECTORS];
	struct tandem_channel channels[IVSHMEM_MAX_VECTORS];
};

static const struct pci_device_id tandem_ids[] = {
	{ PCI_DEVICE(TANDEM_PCI_VENDOR, TANDEM_PCI_MAILBOX) },
	{ PCI_DEVICE(TANDEM_PCI_VENDOR, IVSHMEM_PCI_DEVICE) },
	{}
};
MODULE_DEVICE_TABLE(pci, tandem_ids);

static LIST_HEAD(mailboxes);
static DEFINE_MUTEX(mailboxes_lock);

static struct tandem_channel *to_channel(struct mbox_chan *chan)
{
	return chan->con_priv;
}

static u32 acknowledge(struct tandem_channel *ch)
{
	if (!(ch->flags & TANDEM_MBOX_DOORBELL))
		return readl(ch->mbox->regs + TANDEM_DATA(ch->index));
	writel(1, ch->mbox->doorbells + TANDEM_DOORBELL_ACK(ch->index));
	return 1;
}

static void receive_data(struct tandem_channel *ch)
{
	struct tandem_mbox *mbox = ch->mbox;
	u32 word = 1;

	guard(spinlock_irqsave)(&ch->lock);
	/* The framework would call a client that is not there. */
	if (!ch->bound) {
		ch->missed = true;
		return;
	}
	ch->missed = false;
	if (!mbox->is_ivshmem)
		word = acknowledge(ch);
	mbox_chan_received_data(&mbox->chans[ch->index], &word);
}

/* Ends the message in flight, if any: an unexpected TX_DONE means nothing. */
static void finish_send(struct tandem_channel *ch, int result)
{
	guard(spinlock_irqsave)(&ch->lock);
	if (ch->bound && atomic_xchg(&ch->in_flight, 0))
		mbox_chan_txdone(&ch->mbox->chans[ch->index], result);
}

static void finish_ring(struct irq_work *work)
{
	finish_send(container_of(work, struct tandem_channel, rung), 0);
}

static void check_link(struct tandem_mbox *mbox)
{
	u32 old = mbox->link, new = readl(mbox->regs + TANDEM_LINK);
	u16 arrivals = TANDEM_LINK_COUNT(new) - TANDEM_LINK_COUNT(old);
	int i;

	if (new == old)
		return;
	WRITE_ONCE(mbox->link, new);
	/* Changes merge, so count. What was sent to nobody waits for a newcomer. */
	if (TANDEM_LINK_ATTACHED(old) + arrivals > TANDEM_LINK_ATTACHED(new)) {
		dev_info(&mbox->pdev->dev, "the peer left\n");
		for (i = 0; i < TANDEM_CHANNELS; i++)
			finish_send(&mbox->channels[i], -ECONNRESET);
		atomic_notifier_call_chain(&mbox->notifiers, TANDEM_MBOX_PEER_LOST, NULL);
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
	finish_send(ch, 0);
	return IRQ_HANDLED;
}

static irqreturn_t link_irq(int irq, void *mbox)
{
	check_link(mbox);
	return IRQ_HANDLED;
}

/* With one vector, the status registers say what happened. */
static irqreturn_t shared_irq(int irq, void *data)
{
	struct tandem_mbox *mbox = data;
	unsigned long waiting;
	unsigned int i;

	guard(spinlock_irqsave)(&mbox->status_lock);
	check_link(mbox);
	waiting = readl(mbox->regs + TANDEM_TXDONE);
	for_each_set_bit(i, &waiting, TANDEM_CHANNELS)
		finish_send(&mbox->channels[i], 0);
	waiting = readl(mbox->regs + TANDEM_ISTATUS);
	for_each_set_bit(i, &waiting, TANDEM_CHANNELS)
		receive_data(&mbox->channels[i]);
	return IRQ_HANDLED;
}

static int tandem_send_data(struct mbox_chan *chan, void *message)
{
	struct tandem_channel *ch = to_channel(chan);
	struct tandem_mbox *mbox = ch->mbox;

	atomic_set(&ch->in_flight, 1);
	if (mbox->is_ivshmem) {
		writel(IVSHMEM_RING((u32)READ_ONCE(mbox->peer), ch->index), mbox->regs + IVSHMEM_DOORBELL);
		irq_work_queue(&ch->rung);
	} else if (ch->flags & TANDEM_MBOX_DOORBELL) {
		writel(1, mbox->doorbells + TANDEM_DOORBELL_DATA(ch->index));
	} else {
		writel(message ? *(u32 *)message : 1, mbox->regs + TANDEM_DATA(ch->index));
	}
	return 0;
}

/* The mailbox holds the events of a channel without a client; for ivshmem, `missed` does. */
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
	mbox->ien = bound ? mbox->ien | BIT(ch->index) : mbox->ien & ~BIT(ch->index);
	writel(mbox->ien, mbox->regs + TANDEM_IEN);
}

static int tandem_startup(struct mbox_chan *chan)
{
	struct tandem_channel *ch = to_channel(chan);

	atomic_set(&ch->in_flight, 0);
	set_bound(ch, true);
	if (!ch->mbox->is_ivshmem && ch->mbox->vectors == 1)
		shared_irq(0, ch->mbox);
	else if (READ_ONCE(ch->missed))
		receive_data(ch);
	return 0;
}

static void tandem_shutdown(struct mbox_chan *chan)
{
	set_bound(to_channel(chan), false);
}

static const struct mbox_chan_ops tandem_ops = {
	.send_data = tandem_send_data,
	.startup = tandem_startup,
	.shutdown = tandem_shutdown,
};

static void release_mbox(struct kref *ref)
{
	struct tandem_mbox *mbox = container_of(ref, struct tandem_mbox, ref);

	pci_dev_put(mbox->pdev);
	kfree(mbox);
}

static void put_mbox(void *data)
{
	struct tandem_mbox *mbox = data;

	kref_put(&mbox->ref, release_mbox);
}

/* Its place among our kinds of device on the bus, bound or not. */
static unsigned int link_number(struct pci_dev *pdev)
{
	struct pci_dev *other = NULL;
	unsigned int number = 0;

	for_each_pci_dev(other)
		number += pci_match_id(tandem_ids, other) && pci_dev_id(other) < pci_dev_id(pdev);
	return number;
}

static struct tandem_mbox *find_mbox(unsigned int link)
{
	struct tandem_mbox *mbox;

	list_for_each_entry(mbox, &mailboxes, node)
		if (link_number(mbox->pdev) == link)
			return mbox;
	return NULL;
}

struct mbox_chan *tandem_mbox_get_channel(unsigned int link, unsigned int channel,
					  unsigned int flags)
{
	struct tandem_mbox *mbox;

	if (flags & ~TANDEM_MBOX_DOORBELL)
		return ERR_PTR(-EINVAL);
	guard(mutex)(&mailboxes_lock);
	mbox = find_mbox(link);
	if (!mbox)
		return ERR_PTR(-ENODEV);
	if (channel >= mbox->controller.num_chans || (mbox->is_ivshmem && !flags))
		return ERR_PTR(-EINVAL);
	if (mbox->channels[channel].claimed)
		return ERR_PTR(-EBUSY);
	mbox->channels[channel].claimed = true;
	mbox->channels[channel].flags = flags;
	kref_get(&mbox->ref);
	return &mbox->chans[channel];
}
EXPORT_SYMBOL_GPL(tandem_mbox_get_channel);

void tandem_mbox_put_channel(struct mbox_chan *chan)
{
	struct tandem_channel *ch = to_channel(chan);

	guard(mutex)(&mailboxes_lock);
	mbox_free_channel(chan);
	ch->claimed = false;
	put_mbox(ch->mbox);
}
EXPORT_SYMBOL_GPL(tandem_mbox_put_channel);

struct device *tandem_mbox_device(struct mbox_chan *chan)
{
	return &to_channel(chan)->mbox->pdev->dev;
}
EXPORT_SYMBOL_GPL(tandem_mbox_device);

bool tandem_mbox_peer_attached(struct mbox_chan *chan)
{
	return TANDEM_LINK_ATTACHED(READ_ONCE(to_channel(chan)->mbox->link));
}
EXPORT_SYMBOL_GPL(tandem_mbox_peer_attached);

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

static int request_vectors(struct tandem_mbox *mbox)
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

static struct tandem_mbox *alloc_mbox(struct pci_dev *pdev)
{
	struct tandem_mbox *mbox = kzalloc(sizeof(*mbox), GFP_KERNEL);
	int i;

	if (!mbox)
		return NULL;
	kref_init(&mbox->ref);
	mbox->pdev = pci_dev_get(pdev);
	spin_lock_init(&mbox->status_lock);
	mutex_init(&mbox->ien_lock);
	ATOMIC_INIT_NOTIFIER_HEAD(&mbox->notifiers);
	for (i = 0; i < ARRAY_SIZE(mbox->channels); i++) {
		init_irq_work(&mbox->channels[i].rung, finish_ring);
		mbox->channels[i].mbox = mbox;
		mbox->channels[i].index = i;
		spin_lock_init(&mbox->channels[i].lock);
		mbox->chans[i].con_priv = &mbox->channels[i];
	}
	mbox->controller.dev = &pdev->dev;
	mbox->controller.ops = &tandem_ops;
	mbox->controller.chans = mbox->chans;
	mbox->controller.txdone_irq = true;
	return devm_add_action_or_reset(&pdev->dev, put_mbox, mbox) ? NULL : mbox;
}

static int set_up_mailbox(struct tandem_mbox *mbox)
{
	static const char *const modes[] = { "unknown", "simple", "receive", "both" };
	u32 cfg = readl(mbox->regs + TANDEM_CFG);

	mbox->doorbells = pcim_iomap(mbox->pdev, TANDEM_BAR_DOORBELLS, 0);
	if (!mbox->doorbells)
		return -ENOMEM;
	mbox->vectors = TANDEM_CFG_MODE(cfg) == TANDEM_MODE_SIMPLE ? 1 : TANDEM_VECTORS;
	mbox->controller.num_chans = TANDEM_CHANNELS;
	mbox->ien = TANDEM_IEN_LINK;
	writel(mbox->ien, mbox->regs + TANDEM_IEN);
	mbox->link = readl(mbox->regs + TANDEM_LINK);
	dev_info(&mbox->pdev->dev, "mode %s, side %u, peer %s\n", modes[TANDEM_CFG_MODE(cfg)],
		 TANDEM_CFG_SIDE(cfg), TANDEM_LINK_ATTACHED(mbox->link) ? "attached" : "absent");
	return 0;
}

static int set_up_ivshmem(struct tandem_mbox *mbox)
{
	int vectors = pci_msix_vec_count(mbox->pdev);
	u16 id = readl(mbox->regs + IVSHMEM_POSITION);

	/* ivshmem-plain has the same IDs, and no interrupts. */
	if (vectors <= 0)
		return -ENODEV;
	mbox->is_ivshmem = true;
	mbox->vectors = min(vectors, IVSHMEM_MAX_VECTORS);
	mbox->controller.num_chans = mbox->vectors;
	mbox->peer = id ^ 1;
	/* The device does not tell who is there. */
	mbox->link = 1;
	dev_info(&mbox->pdev->dev, "ivshmem ID %u, %u vectors\n", id, mbox->vectors);
	return 0;
}

static int tandem_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct tandem_mbox *mbox = alloc_mbox(pdev);
	int err;

	if (!mbox)
		return -ENOMEM;
	err = pcim_enable_device(pdev);
	if (err)
		return err;
	mbox->regs = pcim_iomap(pdev, TANDEM_BAR_REGS, 0);
	if (!mbox->regs)
		return -ENOMEM;
	err = id->device == IVSHMEM_PCI_DEVICE ? set_up_ivshmem(mbox) : set_up_mailbox(mbox);
	if (err)
		return err;
	pci_set_master(pdev);
	err = request_vectors(mbox);
	if (err)
		return dev_err_probe(&pdev->dev, err, "cannot get %u MSI-X vectors\n", mbox->vectors);
	err = mbox_controller_register(&mbox->controller);
	if (err)
		return err;

	pci_set_drvdata(pdev, mbox);
	scoped_guard(mutex, &mailboxes_lock)
		list_add_tail(&mbox->node, &mailboxes);
	return 0;
}

static void tandem_remove(struct pci_dev *pdev)
{
	struct tandem_mbox *mbox = pci_get_drvdata(pdev);

	guard(mutex)(&mailboxes_lock);
	list_del(&mbox->node);
	mbox_controller_unregister(&mbox->controller);
	if (!mbox->is_ivshmem)
		writel(0, mbox->regs + TANDEM_IEN);
}

static ssize_t id_show(struct device *dev, struct device_attribute *attr, char *text)
{
	struct tandem_mbox *mbox = dev_get_drvdata(dev);

	return sysfs_emit(text, "%u\n", readl(mbox->regs + IVSHMEM_POSITION));
}

static ssize_t peer_show(struct device *dev, struct device_attribute *attr, char *text)
{
	struct tandem_mbox *mbox = dev_get_drvdata(dev);

	return sysfs_emit(text, "%u\n", READ_ONCE(mbox->peer));
}

static ssize_t peer_store(struct device *dev, struct device_attribute *attr, const char *text,
			  size_t length)
{
	struct tandem_mbox *mbox = dev_get_drvdata(dev);
	u16 peer;
	int err = kstrtou16(text, 0, &peer);

	if (err)
		return err;
	WRITE_ONCE(mbox->peer, peer);
	return length;
}

static DEVICE_ATTR_RO(id);
static DEVICE_ATTR_RW(peer);
static struct attribute *ivshmem_attrs[] = { &dev_attr_id.attr, &dev_attr_peer.attr, NULL };

static umode_t only_on_ivshmem(struct kobject *kobj, struct attribute *attr, int index)
{
	return to_pci_dev(kobj_to_dev(kobj))->device == IVSHMEM_PCI_DEVICE ? attr->mode : 0;
}

static const struct attribute_group tandem_group = {
	.name = "ivshmem",
	.attrs = ivshmem_attrs,
	.is_visible = only_on_ivshmem,
};
__ATTRIBUTE_GROUPS(tandem);

static struct pci_driver tandem_driver = {
	.name = KBUILD_MODNAME,
	.id_table = tandem_ids,
	.probe = tandem_probe,
	.remove = tandem_remove,
	.dev_groups = tandem_groups,
};
module_pci_driver(tandem_driver);

MODULE_DESCRIPTION("Mailbox controller for Tandem's PCI mailbox and for ivshmem");
MODULE_LICENSE("GPL");
