/* Every public name of the released C headers. Most checks are made as it compiles. */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "ivshmem_regs.h"
#include "tandem_ioctl.h"
#include "tandem_linux.h"
#include "tandem_queue.h"
#include "tandem_regs.h"

/* The kernel's types that tandem_mbox.h uses. */
typedef unsigned short u16;
struct device;
struct mbox_chan;
struct mbox_client;
struct notifier_block;
#include "tandem_mbox.h"

#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed")
#define TYPE(name, ...) \
	_Static_assert(__builtin_types_compatible_p(__typeof__(name), __VA_ARGS__), #name " has changed")
#define FIELD(owner, name, ...) TYPE(((struct owner *)0)->name, __VA_ARGS__)
/* For a structure that the driver reads, or that programs fill in by position. */
#define FIELD_AT(offset, owner, name, ...) \
	FIELD(owner, name, __VA_ARGS__);   \
	VALUE(offsetof(struct owner, name), offset)

/* tandem_regs.h */
VALUE(TANDEM_PCI_VENDOR, 0x1af4);
VALUE(TANDEM_PCI_MAILBOX, 0x1111);
VALUE(TANDEM_CHANNELS, 8);
VALUE(TANDEM_BAR_REGS, 0);
VALUE(TANDEM_BAR_MSIX, 1);
VALUE(TANDEM_BAR_SHM, 2);
VALUE(TANDEM_BAR_PORT_DOORBELLS, 4);
VALUE(TANDEM_BAR_DOORBELLS, 5);
VALUE(TANDEM_CFG, 0x00);
VALUE(TANDEM_ISTATUS, 0x04);
VALUE(TANDEM_IEN, 0x08);
VALUE(TANDEM_LINK, 0x0c);
VALUE(TANDEM_TXDONE, 0x10);
VALUE(TANDEM_MODE_SIMPLE, 1);
VALUE(TANDEM_MODE_RECEIVE, 2);
VALUE(TANDEM_MODE_BOTH, 3);
VALUE(TANDEM_IEN_LINK, 0x80000000u);
VALUE(TANDEM_VECTOR_LINK, 16);
VALUE(TANDEM_VECTORS, 17);
VALUE(TANDEM_DATA(0), 0x20);
VALUE(TANDEM_DATA(7), 0x100);
VALUE(TANDEM_ACK(0), 0x24);
VALUE(TANDEM_ACK(7), 0x104);
VALUE(TANDEM_CFG_CHANNELS(0x10208), 8);
VALUE(TANDEM_CFG_MODE(0x10208), 2);
VALUE(TANDEM_CFG_SIDE(0x10208), 1);
VALUE(TANDEM_LINK_ATTACHED(0x50001), 1);
VALUE(TANDEM_LINK_COUNT(0x50001), 5);
VALUE(TANDEM_DOORBELL_DATA(7), 56);
VALUE(TANDEM_DOORBELL_ACK(7), 60);
VALUE(TANDEM_VECTOR_DATA(7), 14);
VALUE(TANDEM_VECTOR_TX_DONE(7), 15);

/* ivshmem_regs.h */
VALUE(IVSHMEM_PCI_DEVICE, 0x1110);
VALUE(IVSHMEM_MAX_VECTORS, 64);
VALUE(IVSHMEM_POSITION, 0x08);
VALUE(IVSHMEM_DOORBELL, 0x0c);
VALUE(IVSHMEM_RING(2, 3), 0x20003);

/* tandem_ioctl.h. A request's number includes the size of its structure. */
VALUE(TANDEM_MAP_DOORBELLS, 0);
VALUE(TANDEM_MAP_MEMORY, 0x1000);
VALUE(TANDEM_CLAIM_QUIET, 1u);
VALUE(TANDEM_CLAIM_LIFE, 2u);
VALUE(TANDEM_LINK_IS_ATTACHED, 1u);
VALUE(TANDEM_LINK_HAS_CHANGED, 2u);
VALUE(TANDEM_LINK_HAS_LOST_PEER, 4u);
VALUE(TANDEM_IOCTL_INFO, 0x8020ba40);
VALUE(TANDEM_IOCTL_CLAIM, 0xc018ba41);
VALUE(TANDEM_IOCTL_BIND, 0x4008ba42);
VALUE(sizeof(struct tandem_events), 24);
FIELD_AT(0, tandem_info, memory_size, __u64);
FIELD_AT(8, tandem_info, channels, __u32);
FIELD_AT(12, tandem_info, side, __u32);
FIELD_AT(16, tandem_info, mode, __u32);
FIELD_AT(20, tandem_info, link, __u32);
FIELD_AT(24, tandem_info, reserved, __u32[2]);
FIELD_AT(0, tandem_claim, channel, __u32);
FIELD_AT(4, tandem_claim, flags, __u32);
FIELD_AT(8, tandem_claim, life_offset, __u64);
FIELD_AT(16, tandem_claim, ring_offset, __u32);
FIELD_AT(20, tandem_claim, ring_value, __u32);
FIELD_AT(0, tandem_bind, channel, __u32);
FIELD_AT(4, tandem_bind, eventfd, __s32);
FIELD_AT(0, tandem_events, data, __u64);
FIELD_AT(8, tandem_events, tx_done, __u64);
FIELD_AT(16, tandem_events, link, __u32);
FIELD_AT(20, tandem_events, reserved, __u32);

/* tandem_queue.h */
VALUE(TQ_VERSION, 1);
VALUE(TQ_FOREVER, UINT64_MAX);
VALUE(TQ_TIMED_OUT, -1);
VALUE(TQ_PEER_GONE, -2);
VALUE(TQ_CORRUPT, -3);
VALUE(TQ_VERSION_DIFFERS, -4);
VALUE(TQ_SIZE_DIFFERS, -5);
VALUE(TQ_BAD_REGION, -6);
VALUE(TQ_TOO_LARGE, -7);
VALUE(TQ_SYSTEM, -8);
VALUE(TQ_MESSAGE, 1);
VALUE(TQ_ROOM, 2);
VALUE(TQ_LINK_QUIET, 0);
VALUE(TQ_LINK_LOST, 1);
VALUE(TQ_LINK_REPLACED, 2);
VALUE(TQ_ADAPTIVE, 0);
VALUE(TQ_INTERRUPTS, 1);
VALUE(TQ_POLLING, 2);
VALUE(sizeof(enum tq_error), sizeof(int));
VALUE(sizeof(enum tq_want), sizeof(int));
FIELD_AT(0, tq_platform, now, uint64_t (*)(void));
FIELD_AT(8, tq_platform, ring, void (*)(struct tq *));
FIELD_AT(16, tq_platform, collect, enum tq_link_news (*)(struct tq *));
FIELD_AT(24, tq_platform, sleep, void (*)(struct tq *const *, size_t, uint64_t));
FIELD_AT(0, tq_policy, kind, enum tq_policy_kind);
FIELD_AT(4, tq_policy, poll_start_rate, uint32_t);
FIELD_AT(8, tq_policy, poll_stop_idle, uint64_t);
FIELD(tq_poller, policy, struct tq_policy);
FIELD(tq, context, void *);
TYPE(tq_policy_of, struct tq_policy(enum tq_policy_kind));
TYPE(tq_strerror, const char *(int));
TYPE(tq_arm, bool(struct tq *, unsigned));
TYPE(tq_poller_init, void(struct tq_poller *, struct tq_policy));
TYPE(tq_poller_next, int(struct tq_poller *, struct tq *const *, size_t, uint64_t));
TYPE(tq_set_policy, void(struct tq *, struct tq_policy));
TYPE(tq_open, int(struct tq *, void *, size_t, unsigned, const struct tq_platform *, void *));
TYPE(tq_close, void(struct tq *));
TYPE(tq_wipe, int(void *, size_t));
TYPE(tq_largest_message, size_t(const struct tq *));
TYPE(tq_drain, int(struct tq *, uint64_t));
TYPE(tq_reserve, int(struct tq *, void **, size_t, uint64_t));
TYPE(tq_commit, int(struct tq *, size_t));
TYPE(tq_peek, int(struct tq *, const void **, size_t *, uint64_t));
TYPE(tq_release, void(struct tq *));
TYPE(tq_send, int(struct tq *, const void *, size_t, uint64_t));
TYPE(tq_receive, long(struct tq *, void *, size_t, uint64_t));
TYPE(tq_begin_batch, void(struct tq *));
TYPE(tq_end_batch, void(struct tq *));

/* tandem_linux.h */
FIELD(tq_linux, queue, struct tq);
FIELD(tq_linux, fd, int);
TYPE(tq_linux_open, int(struct tq_linux *, const char *, unsigned));
TYPE(tq_linux_close, void(struct tq_linux *));
TYPE(tq_linux_wipe, int(const char *, unsigned));

/* tandem_mbox.h */
VALUE(TANDEM_MBOX_DOORBELL, 1);
VALUE(TANDEM_MBOX_PEER_ATTACHED, 0);
VALUE(TANDEM_MBOX_PEER_LOST, 1);
VALUE(sizeof(enum tandem_mbox_link_event), sizeof(int));
TYPE(tandem_mbox_get_channel, struct mbox_chan *(unsigned int, unsigned int, unsigned int));
TYPE(tandem_mbox_bind_client, int(struct mbox_chan *, struct mbox_client *));
TYPE(tandem_mbox_put_channel, void(struct mbox_chan *));
TYPE(tandem_mbox_device, struct device *(struct mbox_chan *));
TYPE(tandem_mbox_peer_attached, bool(struct mbox_chan *));
TYPE(tandem_mbox_register_notifier, int(struct mbox_chan *, struct notifier_block *));
TYPE(tandem_mbox_unregister_notifier, int(struct mbox_chan *, struct notifier_block *));

/* A platform with no peer. Every timeout below is zero, so nothing sleeps. */

static uint64_t now(void)
{
	return 0;
}

static void ring(struct tq *queue)
{
	(void)queue;
}

static enum tq_link_news collect(struct tq *queue)
{
	(void)queue;
	return TQ_LINK_QUIET;
}

static void expect(struct tq *queue, const void *message, long length)
{
	char buffer[256];

	assert(tq_receive(queue, buffer, sizeof(buffer), 0) == length);
	assert(memcmp(buffer, message, length) == 0);
}

/* Takes the path of stored/queue.mem, whose content queue_crate.rs describes. */
int main(int argc, char **argv)
{
	static const struct tq_platform platform = { now, ring, collect, NULL };
	static uint64_t memory[1024];
	struct tq_policy policy = tq_policy_of(TQ_ADAPTIVE);
	FILE *file = fopen(argv[argc - 1], "rb");
	unsigned char pattern[100];
	struct tq queue;

	assert(policy.poll_start_rate == 5000 && policy.poll_stop_idle == 500000);

	assert(file && fread(memory, sizeof(memory), 1, file) == 1);
	assert(tq_open(&queue, (char *)memory + 3 * 1024, 1024, 1, &platform, NULL) == 0);
	expect(&queue, "before the wrap", 15);
	expect(&queue, memset(pattern, 0xa5, sizeof(pattern)), sizeof(pattern));
	expect(&queue, "", 0);
	expect(&queue, "after the wrap", 14);
	assert(tq_receive(&queue, pattern, sizeof(pattern), 0) == TQ_TIMED_OUT);
	return 0;
}
