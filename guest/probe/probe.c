/*
 * The guest of `tandem pingpong`. With `pingpong=echo` on its command line it
 * answers each DATA interrupt on channel 0 with a doorbell. With `pingpong=ping`
 * it times `pingpong_iterations` such round trips, and prints them afterwards.
 * It runs the same instructions in every mode, on the mailbox and on ivshmem.
 */
#include "bare.h"
#include "ivshmem_regs.h"
#include "pci.h"
#include "tandem_regs.h"

#define MAX_ITERATIONS 1000000
#define WARM_UP 500
#define TEXT(macro) QUOTED(macro)
#define QUOTED(text) #text
#define DATA_VECTOR 0x40

#define PVH_CMDLINE 24
#define KVM_CLOCK_MSR 0x4b564d01

static uintptr_t doorbell;
static uint32_t ring;
static volatile bool answered;
static uint32_t samples[MAX_ITERATIONS];

/* KVM fills this in; we need only its scale from TSC ticks to nanoseconds. */
static volatile struct {
	uint32_t version, unused[5], multiplier;
	int8_t shift;
} clock __attribute__((aligned(32)));

static _Noreturn void fail(const char *why)
{
	print("pingpong: failed: ");
	print(why);
	print("\n");
	power_off();
}

/* What follows `prefix` in `text`, or NULL. */
static const char *after(const char *text, const char *prefix)
{
	for (; *text; text++) {
		size_t same = 0;

		while (prefix[same] && prefix[same] == text[same])
			same++;
		if (!prefix[same])
			return text + same;
	}
	return NULL;
}

/* DATA of channel 0 has vector 0 in every mode. Over ivshmem, the peers are 0 and 1. */
static void open_device(void (*on_data)(struct interrupt_frame *))
{
	unsigned mailbox = pci_find(TANDEM_PCI_VENDOR, TANDEM_PCI_MAILBOX);
	unsigned slot = mailbox ?: pci_find(TANDEM_PCI_VENDOR, IVSHMEM_PCI_DEVICE);
	uintptr_t registers;

	if (!slot)
		fail("there is no mailbox or ivshmem device");
	set_handler(DATA_VECTOR, on_data);
	pci_enable(slot);
	registers = pci_bar(slot, TANDEM_BAR_REGS);
	if (mailbox) {
		doorbell = pci_bar(slot, TANDEM_BAR_DOORBELLS) + TANDEM_DOORBELL_DATA(0);
		write32(registers + TANDEM_IEN, 1);
	} else {
		doorbell = registers + IVSHMEM_DOORBELL;
		ring = IVSHMEM_RING(read32(registers + IVSHMEM_POSITION) ^ 1, 0);
	}
	pci_route(slot, 0, DATA_VECTOR);
}

static INTERRUPT void answer(struct interrupt_frame *frame)
{
	write32(doorbell, ring);
	end_of_interrupt();
}

static INTERRUPT void note_answer(struct interrupt_frame *frame)
{
	answered = true;
	end_of_interrupt();
}

static uint64_t ticks(void)
{
	uint32_t low, high;

	__asm__ volatile("rdtsc" : "=a"(low), "=d"(high));
	return (uint64_t)high << 32 | low;
}

/* In ticks; a stall of over a second reads as the largest value. */
static uint32_t round_trip(void)
{
	uint64_t start, took;

	answered = false;
	start = ticks();
	write32(doorbell, ring);
	do
		wait_for_interrupt();
	while (!answered);
	took = ticks() - start;
	return took > UINT32_MAX ? UINT32_MAX : took;
}

static void print_nanoseconds(uint64_t took)
{
	char digits[17], *end = digits + sizeof(digits), *at = end;
	int shift = clock.shift;

	took = shift < 0 ? took >> -shift : took << shift;
	took = (unsigned __int128)took * clock.multiplier >> 32;
	do
		*--at = "0123456789abcdef"[took & 15];
	while (took >>= 4);
	*--at = ' ';
	write_console(at, end - at);
}

static void ping(const char *count)
{
	unsigned iterations = 0, i;

	for (; count && *count >= '0' && *count <= '9' && iterations <= MAX_ITERATIONS; count++)
		iterations = iterations * 10 + *count - '0';
	if (!iterations || iterations > MAX_ITERATIONS)
		fail("pingpong_iterations is not 1 to " TEXT(MAX_ITERATIONS));
	write_msr(KVM_CLOCK_MSR, (uintptr_t)&clock | 1);
	open_device(note_answer);

	/* Touch the samples' pages now, so that the host does not fault them in later. */
	for (i = 0; i < iterations; i += 1024)
		*(volatile uint32_t *)&samples[i] = 0;
	for (i = 0; i < WARM_UP; i++)
		round_trip();
	for (i = 0; i < iterations; i++)
		samples[i] = round_trip();

	if (!clock.multiplier)
		fail("KVM gives no clock");
	print("pingpong: warm-up " TEXT(WARM_UP));
	for (i = 0; i < iterations; i++) {
		if (i % 256 == 0)
			print("\npingpong: samples");
		print_nanoseconds(samples[i]);
	}
	print("\npingpong: done\n");
}

void guest_main(const void *boot_info)
{
	const char *cmdline = *(const char **)((uintptr_t)boot_info + PVH_CMDLINE);

	if (after(cmdline, "pingpong=ping")) {
		ping(after(cmdline, "pingpong_iterations="));
	} else if (after(cmdline, "pingpong=echo")) {
		open_device(answer);
		print("pingpong: ready\n");
		for (;;)
			wait_for_interrupt();
	} else {
		fail("say pingpong=ping or pingpong=echo");
	}
}
