// SPDX-License-Identifier: GPL-2.0
/* Passes kicks between a remote processor and its virtio rings, while those exist. */

#include "rproc.h"

void tandem_remote_kick(struct rproc *rproc, int notifyid)
{
	struct tandem_remote *remote = rproc->priv;

	tandem_mbox_ring(remote->chan);
}

/* rpmsg's callbacks may sleep, so they cannot run in the interrupt. */
static void serve_vring(struct work_struct *work)
{
	struct tandem_vring *vring = container_of(work, struct tandem_vring, work);
	struct tandem_remote *remote = vring->remote;

	if (READ_ONCE(remote->are_vrings_live))
		rproc_vq_interrupt(remote->rproc, vring - remote->vrings);
}

void tandem_remote_init_vrings(struct tandem_remote *remote)
{
	int i;

	for (i = 0; i < TANDEM_MAX_VRINGS; i++) {
		remote->vrings[i].remote = remote;
		INIT_WORK(&remote->vrings[i].work, serve_vring);
	}
}

/* Kicks merge and name no ring, so each one is for all. */
void tandem_remote_serve_vrings(struct tandem_remote *remote)
{
	int i;

	for (i = 0; i <= min(READ_ONCE(remote->rproc->max_notifyid), TANDEM_MAX_VRINGS - 1); i++)
		queue_work(system_highpri_wq, &remote->vrings[i].work);
}

void tandem_remote_cancel_vrings(struct tandem_remote *remote)
{
	int i;

	WRITE_ONCE(remote->are_vrings_live, false);
	for (i = 0; i < TANDEM_MAX_VRINGS; i++)
		cancel_work_sync(&remote->vrings[i].work);
}

/* The last subdevice starts after the virtio devices, and stops before they free their rings. */
void tandem_remote_order_subdev(struct tandem_remote *remote)
{
	rproc_remove_subdev(remote->rproc, &remote->subdev);
	rproc_add_subdev(remote->rproc, &remote->subdev);
}
