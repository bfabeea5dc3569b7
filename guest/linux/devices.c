// SPDX-License-Identifier: GPL-2.0
/* The list of devices: their numbers, their reference counts, and the lock that guards it. */

#include <linux/module.h>

#include "device.h"

const struct pci_device_id tandem_ids[] = {
	{ PCI_DEVICE(TANDEM_PCI_VENDOR, TANDEM_PCI_MAILBOX) },
	{ PCI_DEVICE(TANDEM_PCI_VENDOR, IVSHMEM_PCI_DEVICE) },
	{}
};
MODULE_DEVICE_TABLE(pci, tandem_ids);

static LIST_HEAD(mailboxes);
/* Guards the list of devices, the ownership of channels, and removal. */
DEFINE_MUTEX(tandem_lock);

static void release_mbox(struct kref *ref)
{
	struct tandem_mbox *mbox = container_of(ref, struct tandem_mbox, ref);

	if (mbox->is_controller_registered)
		mbox_controller_unregister(&mbox->controller);
	pci_dev_put(mbox->pdev);
	kfree(mbox);
}

void tandem_put(struct tandem_mbox *mbox)
{
	kref_put(&mbox->ref, release_mbox);
}

/*
 * A device's number is its position among the mailboxes and ivshmem devices on the bus. Those
 * without a driver count too, so that unbinding one does not renumber the others.
 */
unsigned int tandem_link_number(struct pci_dev *pdev)
{
	struct pci_dev *other = NULL;
	unsigned int number = 0;

	for_each_pci_dev(other)
		number += pci_match_id(tandem_ids, other) && pci_dev_id(other) < pci_dev_id(pdev);
	return number;
}

/* Call with tandem_lock held. */
struct tandem_mbox *tandem_find(unsigned int link)
{
	struct tandem_mbox *mbox;

	list_for_each_entry(mbox, &mailboxes, node)
		if (tandem_link_number(mbox->pdev) == link)
			return mbox;
	return NULL;
}

/* Makes the device visible to tandem_find(). */
void tandem_add(struct tandem_mbox *mbox)
{
	guard(mutex)(&tandem_lock);
	list_add_tail(&mbox->node, &mailboxes);
}
