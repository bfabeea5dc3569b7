/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Internal definitions of tandem_rproc.ko, which puts the other end of a mailbox under Linux's
 * remoteproc core. Either Linux loads and starts that processor, or it attaches to one that runs.
 */
#ifndef TANDEM_RPROC_H
#define TANDEM_RPROC_H

#include <linux/interrupt.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <linux/remoteproc.h>

#include "tandem_mbox.h"
#include "tandem_regs.h"

/* The core exports these, but declares them only for the drivers in its own folder. */
irqreturn_t rproc_vq_interrupt(struct rproc *rproc, int notifyid);
int rproc_elf_sanity_check(struct rproc *rproc, const struct firmware *fw);
u64 rproc_elf_get_boot_addr(struct rproc *rproc, const struct firmware *fw);
int rproc_elf_load_segments(struct rproc *rproc, const struct firmware *fw);
int rproc_elf_load_rsc_table(struct rproc *rproc, const struct firmware *fw);
struct resource_table *rproc_elf_find_loaded_rsc_table(struct rproc *rproc,
						       const struct firmware *fw);

#define TANDEM_MAX_VRINGS 16

/* A receive callback may wait for a free buffer, so each ring has a work item of its own. */
struct tandem_vring {
	struct work_struct work;
	struct tandem_remote *remote;
};

struct tandem_remote {
	struct list_head node;
	struct rproc *rproc;
	/* The remote processor's parent. Its DMA memory comes from the pool. */
	struct platform_device *pdev;
	struct mbox_client client;
	struct mbox_chan *chan;
	struct notifier_block notifier;
	void __iomem *regs;

	/* The shared memory. Its last quarter is the pool, with a bit for each page that is in use. */
	void *memory;
	size_t pool_start, pool_pages;
	unsigned long *pool;
	struct mutex pool_lock;

	struct rproc_subdev subdev;
	bool are_vrings_live;
	struct tandem_vring vrings[TANDEM_MAX_VRINGS];

	/* For a processor that Linux starts. */
	u32 start_command;
	size_t loaded_end;
	atomic_t is_crash_reported;

	/* For one that Linux attaches to. */
	bool attaches, has_attached, is_leaving;
	struct work_struct follow;
};

/* rproc_vrings.c */
void tandem_remote_init_vrings(struct tandem_remote *remote);
void tandem_remote_serve_vrings(struct tandem_remote *remote);
void tandem_remote_cancel_vrings(struct tandem_remote *remote);
void tandem_remote_kick(struct rproc *rproc, int notifyid);
void tandem_remote_order_subdev(struct tandem_remote *remote);

/* rproc_memory.c */
int tandem_remote_map(struct tandem_remote *remote, struct pci_dev *pci);
int tandem_remote_place_resources(struct tandem_remote *remote, struct resource_table *table,
				  size_t size);

/* rproc_boot.c */
extern const struct rproc_ops tandem_boot_ops;
void tandem_remote_check_crash(struct tandem_remote *remote);

/* rproc_attach.c */
extern const struct rproc_ops tandem_attach_ops;
bool tandem_remote_has_new_table(struct tandem_remote *remote);
void tandem_remote_keep_new_table(struct tandem_remote *remote);
void tandem_remote_follow(struct work_struct *work);

#endif
