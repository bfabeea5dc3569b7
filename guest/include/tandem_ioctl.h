/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* /dev/tandemN, the Nth link as programs see it. docs/programs.md gives the rules. */
#ifndef TANDEM_IOCTL_H
#define TANDEM_IOCTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Offsets for mmap: the doorbell page, which can only ring the peer, and the shared memory. */
#define TANDEM_MAP_DOORBELLS 0
#define TANDEM_MAP_MEMORY 0x1000

struct tandem_info {
	__u64 memory_size;
	__u32 channels;
	/* 0 or 1. On ivshmem, 1 if our ID is above the peer's. */
	__u32 side;
	/* A TANDEM_MODE_*, or 0 on ivshmem. */
	__u32 mode;
	/* TANDEM_LINK_IS_ATTACHED, or 0. */
	__u32 link;
	__u32 reserved[2];
};

/* Claim flag: the peer does not wait for TX_DONE, so the driver sends none if the mode allows. */
#define TANDEM_CLAIM_QUIET 1u
/*
 * Claim flag: when the channel is freed, the driver increments the word at `life_offset` if it is
 * odd, and rings DATA. This tells a queue's peer that the program has gone.
 */
#define TANDEM_CLAIM_LIFE 2u

/* Takes a channel until the file is closed. */
struct tandem_claim {
	__u32 channel;
	__u32 flags;
	/* For TANDEM_CLAIM_LIFE: the offset of the queue's life word in the shared memory. */
	__u64 life_offset;
	/*
	 * Set by the driver: to ring DATA, write `ring_value` at `ring_offset` in the doorbell
	 * page.
	 */
	__u32 ring_offset;
	__u32 ring_value;
};

/* Makes a claimed channel's DATA interrupts signal an eventfd. An `eventfd` of -1 unbinds it. */
struct tandem_bind {
	__u32 channel;
	__s32 eventfd;
};

#define TANDEM_LINK_IS_ATTACHED 1u
#define TANDEM_LINK_HAS_CHANGED 2u
#define TANDEM_LINK_HAS_LOST_PEER 4u

/* What read() returns: the events since the previous read. */
struct tandem_events {
	/* A bit for each claimed channel. */
	__u64 data;
	__u64 tx_done;
	__u32 link;
	__u32 reserved;
};

#define TANDEM_IOCTL_INFO _IOR(0xba, 0x40, struct tandem_info)
#define TANDEM_IOCTL_CLAIM _IOWR(0xba, 0x41, struct tandem_claim)
#define TANDEM_IOCTL_BIND _IOW(0xba, 0x42, struct tandem_bind)

#endif
