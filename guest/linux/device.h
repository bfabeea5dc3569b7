/* SPDX-License-Identifier: GPL-2.0 */
/* What the parts of tandem_mbox.ko share. On ivshmem a channel is a vector. */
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
	unsigned int flags;
	/* The peer waits for no TX_DONE. */
	bool is_quiet;
	/* Guarded by tandem_lock. */
	bool claimed;
	/* Held across the client's callbacks, so that shutdown waits for them. */
	spinlock_t lock;
	bool bound;
	/* The program that has the channel; without one, it is the mailbox framework's. */
	struct tandem_user *user;
	/* A DATA interrupt came as the client left; the next client gets it. */
	bool missed;
	/* An enum tandem_tx_state. */
	atomic_t tx_state;
	/* How many queued messages are to fail without being sent. Guarded by mbox_chan.lock. */
	unsigned int to_fail;
	/* Reports a message that send_data() failed, which send_data() itself may not do. */
	struct delayed_work report_failure;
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
	/* The same as ports; NULL if they have no address. */
	void __iomem *port_doorbells;
	unsigned int vectors;
	bool is_ivshmem;
	/* Our ID, and the ID that sends go to. On a mailbox they are the two sides. */
	u16 id, peer;
	/* Makes one step of reading status and acting on it. */
	spinlock_t status_lock;
	u32 link;
	struct atomic_notifier_head notifiers;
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

/* pci.c */
extern struct mutex tandem_lock;
struct tandem_mbox *tandem_find(unsigned int link);
void tandem_put(struct tandem_mbox *mbox);

/* channel.c */
int tandem_request_vectors(struct tandem_mbox *mbox);
int tandem_channel_claim(struct tandem_mbox *mbox, unsigned int channel, unsigned int flags);
void tandem_channel_start(struct tandem_channel *ch);
void tandem_channel_stop(struct tandem_channel *ch);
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
