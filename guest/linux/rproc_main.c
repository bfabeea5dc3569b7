// SPDX-License-Identifier: GPL-2.0
/* Registers a remote processor for each mailbox that leads to one. */

#include <linux/module.h>

#include "rproc.h"

#define MAX_LINKS 16

static unsigned int attach[MAX_LINKS], attach_count;
module_param_array(attach, uint, &attach_count, 0444);
MODULE_PARM_DESC(attach, "the mailboxes, counted from 0, whose peer runs by itself and speaks rpmsg");

static LIST_HEAD(remotes);

static int start_vrings(struct rproc_subdev *subdev)
{
	struct tandem_remote *remote = container_of(subdev, struct tandem_remote, subdev);

	smp_store_mb(remote->are_vrings_live, true);
	tandem_remote_serve_vrings(remote);
	/* The firmware sleeps until the status in its table changes. */
	tandem_mbox_ring(remote->chan);
	return 0;
}

static void stop_vrings(struct rproc_subdev *subdev, bool crashed)
{
	struct tandem_remote *remote = container_of(subdev, struct tandem_remote, subdev);

	tandem_remote_cancel_vrings(remote);
	if (remote->attaches)
		tandem_remote_keep_new_table(remote);
}

static void on_kick(struct mbox_client *client, void *message)
{
	struct tandem_remote *remote = container_of(client, struct tandem_remote, client);

	if (remote->attaches && tandem_remote_has_new_table(remote))
		queue_work(system_long_wq, &remote->follow);
	else
		tandem_remote_serve_vrings(remote);
}

static int on_link_change(struct notifier_block *nb, unsigned long action, void *data)
{
	struct tandem_remote *remote = container_of(nb, struct tandem_remote, notifier);

	if (remote->attaches)
		queue_work(system_long_wq, &remote->follow);
	else if (action == TANDEM_MBOX_PEER_LOST)
		tandem_remote_check_crash(remote);
	return NOTIFY_OK;
}

static int alloc_rproc(struct tandem_remote *remote, unsigned int link)
{
	char name[TANDEM_REMOTE_NAME_SIZE + 1] = "", firmware[sizeof(name) + 4];

	if (remote->attaches)
		snprintf(name, sizeof(name), "tandem%u", link);
	else
		__ioread32_copy(name, remote->regs + TANDEM_REMOTE_NAME, TANDEM_REMOTE_NAME_SIZE / 4);
	snprintf(firmware, sizeof(firmware), "%s.elf", name);
	remote->rproc = rproc_alloc(&remote->pdev->dev, name,
				    remote->attaches ? &tandem_attach_ops : &tandem_boot_ops, firmware, 0);
	if (!remote->rproc)
		return -ENOMEM;
	remote->rproc->priv = remote;
	remote->rproc->auto_boot = false;
	remote->rproc->dump_conf = RPROC_COREDUMP_ENABLED;
	if (remote->attaches)
		remote->rproc->state = RPROC_DETACHED;
	tandem_remote_init_vrings(remote);
	INIT_WORK(&remote->follow, tandem_remote_follow);
	remote->subdev = (struct rproc_subdev){ .start = start_vrings, .stop = stop_vrings };
	rproc_add_subdev(remote->rproc, &remote->subdev);
	return 0;
}

static bool controls_remote(struct pci_dev *pci)
{
	void __iomem *regs = pci_iomap(pci, TANDEM_BAR_REGS, 0);
	bool is_host = regs && readl(regs + TANDEM_REMOTE_ROLE) == TANDEM_ROLE_HOST;

	if (regs)
		pci_iounmap(pci, regs);
	return is_host;
}

static bool is_listed(unsigned int link)
{
	unsigned int i;

	for (i = 0; i < attach_count; i++)
		if (attach[i] == link)
			return true;
	return false;
}

/* On success the remote owns `chan`. */
static int add_remote(struct mbox_chan *chan, unsigned int link, bool attaches)
{
	struct tandem_remote *remote = kzalloc(sizeof(*remote), GFP_KERNEL);
	const struct platform_device_info info = {
		.parent = tandem_mbox_device(chan),
		.name = "tandem-rproc",
		.id = link,
		.dma_mask = DMA_BIT_MASK(32),
	};
	int err;

	if (!remote)
		return -ENOMEM;
	remote->chan = chan;
	remote->attaches = attaches;
	remote->client = (struct mbox_client){ .dev = info.parent, .rx_callback = on_kick };
	remote->notifier.notifier_call = on_link_change;
	remote->pdev = platform_device_register_full(&info);
	err = PTR_ERR_OR_ZERO(remote->pdev);
	if (err)
		goto free;
	err = tandem_remote_map(remote, to_pci_dev(info.parent)) ?: alloc_rproc(remote, link);
	if (err)
		goto unregister;
	err = rproc_add(remote->rproc);
	if (err)
		goto free_rproc;
	err = tandem_mbox_bind_client(chan, &remote->client);
	if (err)
		goto delete;
	tandem_mbox_register_notifier(chan, &remote->notifier);
	list_add_tail(&remote->node, &remotes);
	return 0;

delete:
	rproc_del(remote->rproc);
free_rproc:
	rproc_free(remote->rproc);
unregister:
	platform_device_unregister(remote->pdev);
free:
	kfree(remote);
	return err;
}

static int probe_link(unsigned int link)
{
	struct mbox_chan *chan = tandem_mbox_get_channel(link, TANDEM_RPMSG_CHANNEL,
							 TANDEM_MBOX_DOORBELL | TANDEM_MBOX_QUIET);
	int err = PTR_ERR_OR_ZERO(chan);

	if (!err) {
		struct pci_dev *pci = to_pci_dev(tandem_mbox_device(chan));
		bool is_mailbox = pci->device == TANDEM_PCI_MAILBOX;

		if (is_mailbox && (controls_remote(pci) || is_listed(link))) {
			err = add_remote(chan, link, !controls_remote(pci));
			if (err)
				tandem_mbox_put_channel(chan);
			return err;
		}
		tandem_mbox_put_channel(chan);
		err = -ENODEV;
	}
	if (!is_listed(link))
		return 0;
	pr_err(KBUILD_MODNAME ": link %u is no mailbox whose channel %u is free\n", link, TANDEM_RPMSG_CHANNEL);
	return err;
}

static void remove_remotes(void)
{
	struct tandem_remote *remote, *next;

	list_for_each_entry_safe(remote, next, &remotes, node) {
		tandem_mbox_unregister_notifier(remote->chan, &remote->notifier);
		WRITE_ONCE(remote->is_leaving, true);
		flush_work(&remote->follow);
		flush_work(&remote->rproc->crash_handler);
		while (!(remote->attaches ? rproc_detach : rproc_shutdown)(remote->rproc))
			;
		rproc_del(remote->rproc);
		tandem_mbox_put_channel(remote->chan);
		cancel_work_sync(&remote->follow);
		tandem_remote_cancel_vrings(remote);
		rproc_free(remote->rproc);
		platform_device_unregister(remote->pdev);
		kfree(remote);
	}
}

/* The processors start here and not in the background, so that a failure is that of loading the module. */
static int __init tandem_rproc_init(void)
{
	struct tandem_remote *remote;
	unsigned int link;
	int err = 0;

	for (link = 0; link < attach_count; link++)
		if (attach[link] >= MAX_LINKS)
			return -ENODEV;
	for (link = 0; link < MAX_LINKS && !err; link++)
		err = probe_link(link);
	list_for_each_entry(remote, &remotes, node) {
		if (remote->attaches) {
			queue_work(system_long_wq, &remote->follow);
			flush_work(&remote->follow);
		} else {
			err = err ?: rproc_boot(remote->rproc);
		}
	}
	if (err)
		remove_remotes();
	return err;
}

module_init(tandem_rproc_init);
module_exit(remove_remotes);
MODULE_DESCRIPTION("Remote processors behind Tandem's mailbox");
MODULE_LICENSE("GPL");
