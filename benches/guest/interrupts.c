/*
 * Interrupts, in kernel mode. With `user`, round trips leave only the halt and the handler there, and so run at full speed
 * on a software KVM. Both ends go through channels= channels in step.
 */
#include "workloads.h"

static unsigned channels, channel;
static volatile bool answered;
/*
 * With `words`, each doorbell of channel 0 carries a number, and the answer is the next. The numbers are in the word
 * page or, with `in_memory`, in the shared memory.
 */
static volatile uint32_t *own_word, *peer_word;

static inline void ring_next_channel(void)
{
	write32(link.doorbell.address + TANDEM_DOORBELL_DATA(channel), link.doorbell.value);
	channel = channel + 1 == channels ? 0 : channel + 1;
}

static INTERRUPT void on_ping(struct interrupt_frame *frame)
{
	ring_next_channel();
	end_of_interrupt();
}

static INTERRUPT void on_word(struct interrupt_frame *frame)
{
	*own_word = *peer_word + 1;
	ring_next_channel();
	end_of_interrupt();
}

static INTERRUPT void on_answer(struct interrupt_frame *frame)
{
	answered = true;
	end_of_interrupt();
}

static void open_channels(void (*handler)(struct interrupt_frame *))
{
	channels = number_option("channels=", 1);
	open_link(handler);
	/* In `simple`, the table has no such entries and ignores this. */
	for (unsigned i = 1; i < channels; i++)
		pci_route(link.slot, TANDEM_VECTOR_DATA(i), DATA_VECTOR);
	write32(pci_bar(link.slot, TANDEM_BAR_REGS) + TANDEM_IEN, (1u << channels) - 1);
	if (option("words")) {
		unsigned side = TANDEM_CFG_SIDE(read32(pci_bar(link.slot, TANDEM_BAR_REGS) + TANDEM_CFG));
		uintptr_t base = option("in_memory") ? pci_bar(link.slot, TANDEM_BAR_SHM) : link.doorbell.address;

		own_word = (void *)(base + TANDEM_WORD(side, 0));
		peer_word = (void *)(base + TANDEM_WORD(!side, 0));
	}
}

static inline void round_trip(void)
{
	answered = false;
	ring_next_channel();
	while (!answered)
		wait_for_interrupt();
}

static void wait_in_user_mode(void)
{
	while (!answered)
		user_sleep(0);
	answered = false;
}

static void answer_in_user_mode(void)
{
	for (;;) {
		wait_in_user_mode();
		if (own_word)
			*own_word = *peer_word + 1;
		ring_next_channel();
	}
}

void answer(void)
{
	open_channels(option("user") ? on_answer : option("words") ? on_word : on_ping);
	print("pingpong: ready\n");
	if (option("user"))
		run_in_user_mode(answer_in_user_mode, false);
	for (;;)
		wait_for_interrupt();
}

static void report_round_trips(void)
{
	report_samples(samples + WARM_UP, count);
	print("pingpong: done\n");
}

/* Always inlined, so that the choice of the mode adds no instruction to a round trip. */
static inline __attribute__((always_inline)) void time_round_trips(bool is_in_user_mode)
{
	uint64_t gap = ticks_in(number_option("gap=", 0));

	prefault(samples, 4 * (WARM_UP + count));
	for (unsigned i = 0; i < WARM_UP + count; i++) {
		uint64_t start;

		spin_for(gap);
		start = ticks();
		if (own_word)
			*own_word = 2 * i;
		if (is_in_user_mode) {
			ring_next_channel();
			wait_in_user_mode();
		} else {
			round_trip();
		}
		if (own_word && *peer_word != 2 * i + 1)
			fail("an answer has the wrong word");
		samples[i] = sample(ticks() - start);
	}
}

static void ask_in_user_mode(void)
{
	time_round_trips(true);
	report_round_trips();
}

/* Times count= round trips, with gap= nanoseconds between them. */
void ask(void)
{
	if (WARM_UP + count > MAX_SAMPLES)
		fail("count is too large");
	open_channels(on_answer);
	if (option("user"))
		run_in_user_mode(ask_in_user_mode, false);
	time_round_trips(false);
	run_in_user_mode(report_round_trips, false);
}

/* Exchanges doorbells without end, and keeps count in the shared memory. */
void rally(void)
{
	volatile uint64_t *made;

	open_channels(on_answer);
	made = (void *)pci_bar(link.slot, TANDEM_BAR_SHM);
	for (;; ++*made) {
		round_trip();
		if (*made == 0)
			print("pingpong: begin\n");
	}
}

/* Times count= writes to each kind of doorbell. Nobody needs to listen. */
void ring_alone(void)
{
	uintptr_t exact, port;
	uint64_t start;

	open_link(on_answer);
	exact = pci_bar(link.slot, TANDEM_BAR_REGS) + TANDEM_DATA(0);
	port = pci_bar(link.slot, TANDEM_BAR_PORT_DOORBELLS);
#define TIME(name, write)                      \
	start = ticks();                       \
	for (uint64_t i = count; i; i--)       \
		write;                         \
	report_number(name, nanoseconds(ticks() - start))
	TIME("mmio", write32(exact, 1));
	TIME("any-length", write32(link.doorbell.address, 1));
	TIME("port", out32(port, 1));
	print("pingpong: done\n");
}

/*
 * Times count= masks and unmasks of each kind. Before each, it waits gap= nanoseconds and, with `busy`, makes a round
 * trip on each channel.
 */
void mask(void)
{
	uint64_t gap = ticks_in(number_option("gap=", 0));
	bool is_busy = option("busy");
	uintptr_t control, ien;
	uint32_t function;

	open_channels(on_answer);
	greet(&answered);
	control = pci_bar(link.slot, TANDEM_BAR_MSIX) + 12;
	ien = pci_bar(link.slot, TANDEM_BAR_REGS) + TANDEM_IEN;
	/* MSI-X is the only capability, and the function mask is bit 14 of its second half. */
	out32(0xcf8, 1u << 31 | link.slot << 11 | 0x34);
	function = in8(0xcfc);
	out32(0xcf8, 1u << 31 | link.slot << 11 | function);
#define TIME_MASK(name, mask, unmask)                                      \
	do {                                                               \
		uint64_t total = 0, start;                                 \
		for (uint64_t i = count; i; i--) {                         \
			spin_for(gap);                                     \
			for (unsigned n = 0; is_busy && n < channels; n++) \
				round_trip();                              \
			start = ticks();                                   \
			mask;                                              \
			unmask;                                            \
			total += ticks() - start;                          \
		}                                                          \
		report_number(name, nanoseconds(total));                   \
	} while (0)
	TIME_MASK("vector", write32(control, 1), write32(control, 0));
	TIME_MASK("function", out16(0xcfe, 0xc000), out16(0xcfe, 0x8000));
	if (option("ien"))
		TIME_MASK("ien", write32(ien, 0), write32(ien, 0xff));
	print("pingpong: done\n");
}
