/*
 * Peers 0 and 1 trade 1,000 interrupts each way on vector 0, and with each a
 * message in shared memory. The same code runs on x86 and on AArch64.
 */
#include "platform.h"

#include "ivshmem_regs.h"

#define ROUNDS 1000
#define WORDS 8

volatile uint32_t counts[2];

struct slot {
	uint32_t has_heard;
	uint32_t message[WORDS];
};

static uint32_t word(unsigned writer, unsigned round, unsigned index)
{
	return (round * WORDS + index) * 2654435761u + writer;
}

void exchange(volatile uint32_t *registers, volatile uint32_t *memory)
{
	unsigned id = registers[IVSHMEM_POSITION / 4], peer = id ^ 1, round, i;
	volatile uint32_t *doorbell = &registers[IVSHMEM_DOORBELL / 4];
	volatile struct slot *ours = (volatile void *)&memory[id << 16];
	volatile struct slot *theirs = (volatile void *)&memory[peer << 16];

	print(id ? "joined as 1\n" : "joined as 0\n");
	/* QEMU drops a ring that comes before its guest is ready, so knock on vector 1 until heard. */
	while (!ours->has_heard || !theirs->has_heard) {
		if (!theirs->has_heard)
			*doorbell = IVSHMEM_RING(peer, 1);
		for (i = 0; i < 100; i++)
			take_interrupts();
		ours->has_heard = counts[1] > 0;
	}

	for (round = 0; round < 2 * ROUNDS; round++) {
		if (round % 2 == id) {
			for (i = 0; i < WORDS; i++)
				ours->message[i] = word(id, round, i);
			write_barrier();
			*doorbell = IVSHMEM_RING(peer, 0);
			continue;
		}
		while (counts[0] <= round / 2)
			sleep_until_interrupt();
		for (i = 0; i < WORDS; i++) {
			if (theirs->message[i] != word(peer, round, i)) {
				print("verdict: a message is wrong\n");
				return;
			}
		}
	}
	print(counts[0] == ROUNDS ? "verdict: 1000 good\n" : "verdict: too many interrupts\n");
}
