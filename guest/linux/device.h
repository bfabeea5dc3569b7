/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Internal definitions of tandem_mbox.ko, which drives Tandem's mailbox and ivshmem.
 *
 * A mailbox has 8 channels, each with two events: DATA announces a message, and TX_DONE
 * acknowledges one. On ivshmem, each MSI-X vector is a channel that has only DATA. A channel is
 * owned either by a kernel client, through the mailbox framework, or by a program, through
 * /dev/tandemN.
 */
#ifndef TANDEM_DEVICE_H
#define TANDEM_DEVICE_H

#include <linux/irq_work.h>
#include <linux/kref.h>
#include <linux/mailbox_controller.h>
#include <linux/miscdevice.h>
#include <linux/pci.h>
#include <linux/workqueue.h>

#include "ivshmem_regs.h"
#include "tandem_mbox.h"
#include "tandem_regs.h"

struct tandem_user;

/* What has become of the message that the mailbox framework last passed to send_data(). */
enum tandem_tx_state {
	/* Its result has been reported, or there was no such message. */
	TANDEM_TX_IDLE,
	/* It has been sent, and waits for the peer's TX_DONE. */
	TANDEM_TX_SENT,
	/* It has failed, and the client has yet to be told. */
	TANDEM_TX_FAILED,
};

struct tandem_channel {
	struct tandem_mbox *mbox;
	unsigned int index;
	/* Those of tandem_mbox_get_channel(). */
	unsigned int flags;
	/* The owner's protocol does not use TX_DONE, so we send it only where we must. */
	bool is_quiet;
	/* The channel has an owner. Guarded by tandem_lock. */
	bool claimed;
	/* Held while the client's callbacks run, so that none is running once it is unbound. */
	spinlock_t lock;
	/* The owner is ready to receive events. Guarded by `lock`. */
	bool bound;
	/* The open file that owns the channel, or NULL if no program does. */
	struct tandem_user *user;
	/* A DATA interrupt arrived while nobody was bound. The next owner receives it. */
	bool missed;
	/* An enum tandem_tx_state. */
	atomic_t tx_state;
	/* How many queued messages are to fail without being sent. Guarded by mbox_chan.lock. */
	unsigned int to_fail;
	/* Reports a message that send_data() failed, which send_data() itself may not do. */
	struct delayed_work report_failure;
	/* Completes an ivshmem send. send_data() cannot: it runs under the framework's lock. */
	struct irq_work rung;
};

struct tandem_mbox {
	/* Counted because clients and open files can outlive the PCI device. */
	struct kref ref;
	struct list_head node;
	struct pci_dev *pdev;
	void __iomem *regs;
	void __iomem *doorbells;
	/* The doorbells in I/O port space, or NULL if that BAR has no address. */
	void __iomem *port_doorbells;
	/* The words by side and channel, or NULL on an older Tandem, which has only the DATA registers. */
	u32 (*words)[TANDEM_CHANNELS];
	unsigned int vectors;
	bool is_ivshmem;
	/* Our ID, and the ID that sends go to. On a mailbox they are the two sides. */
	u16 id, peer;
	/* Serialises shared_irq(), which is also called outside the interrupt. */
	spinlock_t status_lock;
	/* The LINK register as last read. */
	u32 link;
	struct atomic_notifier_head notifiers;
	/* Guards the interrupt enable register, IEN, and our copy of it. */
	struct mutex ien_lock;
	u32 ien;
	/* The open files, and whether the device is gone. Guarded by tandem_lock. */
	struct list_head users;
	bool is_removed;
	/* The address spaces that have called mmap(); see chardev.c. Guarded by tandem_lock. */
	struct list_head mappers;
	struct miscdevice misc;
	char name[16];
	struct mbox_controller controller;
	bool is_controller_registered;
	struct mbox_chan chans[IVSHMEM_MAX_VECTORS];
	struct tandem_channel channels[IVSHMEM_MAX_VECTORS];
};

/* devices.c */
extern const struct pci_device_id tandem_ids[];
extern struct mutex tandem_lock;
unsigned int tandem_link_number(struct pci_dev *pdev);
void tandem_add(struct tandem_mbox *mbox);
struct tandem_mbox *tandem_find(unsigned int link);
void tandem_put(struct tandem_mbox *mbox);

/* channel.c */
int tandem_request_vectors(struct tandem_mbox *mbox);
int tandem_channel_claim(struct tandem_mbox *mbox, unsigned int channel, unsigned int flags);
void tandem_channel_start(struct tandem_channel *ch);
void tandem_channel_stop(struct tandem_channel *ch);
void tandem_channel_send(struct tandem_channel *ch, u32 word);
void tandem_channel_ring(struct tandem_channel *ch);
void tandem_channel_tx_done(struct tandem_channel *ch);
void tandem_channel_report_failures(struct tandem_channel *ch);
void tandem_disconnect(struct tandem_mbox *mbox);

/* controller.c */
int tandem_controller_register(struct tandem_mbox *mbox);
void tandem_controller_detach(struct tandem_mbox *mbox);

/* chardev.c */
int tandem_chardev_register(struct tandem_mbox *mbox, unsigned int link);
void tandem_chardev_unregister(struct tandem_mbox *mbox);
void tandem_user_data(struct tandem_channel *ch);
void tandem_user_tx_done(struct tandem_channel *ch);

#endif
