/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* QEMU's ivshmem-doorbell as a guest sees it. Its vendor and its BARs 0 to 2 are as the mailbox's. */
#ifndef IVSHMEM_REGS_H
#define IVSHMEM_REGS_H

#define IVSHMEM_PCI_DEVICE 0x1110
#define IVSHMEM_MAX_VECTORS 64

/* BAR 0. */
#define IVSHMEM_POSITION 0x08
#define IVSHMEM_DOORBELL 0x0c
#define IVSHMEM_RING(peer, vector) ((peer) << 16 | (vector))

#endif
