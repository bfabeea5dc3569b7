// SPDX-License-Identifier: GPL-2.0
/* Finds Tandem's PCI mailboxes and ivshmem devices, and sets them up. */

#include <linux/io.h>
#include <linux/module.h>

#include "device.h"

static void put_mbox(void *mbox)
{
	tandem_put(mbox);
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
	INIT_LIST_HEAD(&mbox->users);
	INIT_LIST_HEAD(&mbox->mappers);
	ATOMIC_INIT_NOTIFIER_HEAD(&mbox->notifiers);
	for (i = 0; i < ARRAY_SIZE(mbox->channels); i++) {
		mbox->channels[i].mbox = mbox;
		mbox->channels[i].index = i;
		spin_lock_init(&mbox->channels[i].lock);
	}
	return devm_add_action_or_reset(&pdev->dev, put_mbox, mbox) ? NULL : mbox;
}

static int set_up_mailbox(struct tandem_mbox *mbox)
{
	static const char *const modes[] = { "unknown", "simple", "receive", "both" };
	struct resource *bar = &mbox->pdev->resource[TANDEM_BAR_DOORBELLS];
	u32 cfg = readl(mbox->regs + TANDEM_CFG);

	mbox->doorbells = pcim_iomap(mbox->pdev, TANDEM_BAR_DOORBELLS, TANDEM_WORD_PAGE);
	if (!mbox->doorbells)
		return -ENOMEM;
	if (resource_size(bar) > TANDEM_WORD_PAGE) {
		mbox->words = devm_memremap(&mbox->pdev->dev, bar->start + TANDEM_WORD_PAGE,
					    PAGE_SIZE, MEMREMAP_WB);
		if (IS_ERR(mbox->words))
			return PTR_ERR(mbox->words);
	}
	mbox->port_doorbells = pcim_iomap(mbox->pdev, TANDEM_BAR_PORT_DOORBELLS, 0);
	mbox->vectors = TANDEM_CFG_MODE(cfg) == TANDEM_MODE_SIMPLE ? 1 : TANDEM_VECTORS;
	mbox->controller.num_chans = TANDEM_CHANNELS;
	mbox->id = TANDEM_CFG_SIDE(cfg);
	mbox->peer = mbox->id ^ 1;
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

	/* ivshmem-plain has the same PCI IDs, but no interrupts to build channels on. */
	if (vectors <= 0)
		return -ENODEV;
	mbox->is_ivshmem = true;
	mbox->vectors = min(vectors, IVSHMEM_MAX_VECTORS);
	mbox->controller.num_chans = mbox->vectors;
	mbox->id = id;
	mbox->peer = id ^ 1;
	/* ivshmem does not report its peers, so assume that one is attached. */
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
	err = tandem_request_vectors(mbox);
	if (err)
		return dev_err_probe(&pdev->dev, err, "cannot get %u MSI-X vectors\n", mbox->vectors);
	err = tandem_controller_register(mbox);
	if (err)
		return err;
	err = tandem_chardev_register(mbox, tandem_link_number(pdev));
	if (err)
		return err;

	pci_set_drvdata(pdev, mbox);
	tandem_add(mbox);
	return 0;
}

static void tandem_remove(struct pci_dev *pdev)
{
	struct tandem_mbox *mbox = pci_get_drvdata(pdev);

	scoped_guard(mutex, &tandem_lock) {
		list_del(&mbox->node);
		tandem_disconnect(mbox);
		tandem_controller_detach(mbox);
	}
	tandem_chardev_unregister(mbox);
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
