/*
 * The guest of `tandem pingpong`. With `pingpong=echo` on its command line it
 * answers. With `pingpong=ping` it times `pingpong_iterations` round trips, and
 * prints them afterwards. `pingpong_path` says what a round trip is:
 *
 *   (none)  a doorbell and an interrupt each way, with the same instructions in every mode
 *   queue   a message each way through the adaptive queue, in user mode
 *   poll    a word each way in shared memory, in user mode
 */
#include <cpuid.h>

#include "probe.h"

#define MAX_ITERATIONS 1000000
#define WARM_UP 500

static unsigned iterations;
static uint32_t samples[WARM_UP + MAX_ITERATIONS];
static volatile bool answered;

/* Touches each page of `samples`, so that the host does not fault them in during a measurement. */
static void touch_samples(void)
{
	for (unsigned i = 0; i < WARM_UP + iterations + 1023; i += 1024)
		*(volatile uint32_t *)&samples[i < WARM_UP + iterations ? i : WARM_UP + iterations - 1] = 0;
}

static void report(void)
{
	report_number("warm-up", WARM_UP);
	report_samples(samples + WARM_UP, iterations);
	print("pingpong: done\n");
}

/* Interrupts. */

static INTERRUPT void answer(struct interrupt_frame *frame)
{
	write32(link.doorbell.address, link.doorbell.value);
	end_of_interrupt();
}

static INTERRUPT void note_answer(struct interrupt_frame *frame)
{
	answered = true;
	end_of_interrupt();
}

static inline void ping_with_doorbells(bool spins)
{
	touch_samples();
	for (unsigned i = 0; i < WARM_UP + iterations; i++) {
		uint64_t start;

		answered = false;
		start = ticks();
		write32(link.doorbell.address, link.doorbell.value);
		do
			spins ? __builtin_ia32_pause() : wait_for_interrupt();
		while (!answered);
		samples[i] = sample(ticks() - start);
		if (i == 0 && option("pingpong_first"))
			print("pingpong: first\n");
	}
}

static void ping_spinning(void)
{
	ping_with_doorbells(true);
	report();
}

static void spin(void)
{
	for (;;)
		__builtin_ia32_pause();
}

/* Whether the VMM sets KVM_HINTS_REALTIME. If so we poll in place of halting, as Linux does. */
static bool has_dedicated_cpu(void)
{
	unsigned a, b, c, hints;

	__cpuid(0x40000001, a, b, c, hints);
	return hints & 1;
}

static void play_interrupts(bool is_ping)
{
	open_link(is_ping ? note_answer : answer);
	if (is_ping)
		greet(&answered);
	else
		print("pingpong: ready\n");
	if (has_dedicated_cpu())
		run_in_user_mode(is_ping ? ping_spinning : spin, true);
	while (!is_ping)
		wait_for_interrupt();
	ping_with_doorbells(false);
	run_in_user_mode(report, false);
}

/* Shared memory. One reading of the clock ends a round trip and starts the next. */

static inline void ping_in_memory(void (*round_trip)(uint64_t number))
{
	uint64_t last, next;

	touch_samples();
	last = ticks();
	for (unsigned i = 0; i < WARM_UP + iterations; i++, last = next) {
		round_trip(i + 1);
		next = ticks();
		samples[i] = sample(next - last);
	}
	report();
}

static struct tq queue;

static inline void send(uint64_t number)
{
	uint64_t message[] = { number, ~number };

	check(tq_send(&queue, message, sizeof(message), TQ_FOREVER));
}

/* Waits for the message with this number, and checks it. The caller must release it. */
static inline void expect(uint64_t number)
{
	const void *bytes = NULL;
	size_t length = 0;

	check(tq_peek(&queue, &bytes, &length, TQ_FOREVER));
	if (length != 16 || ((const uint64_t *)bytes)[0] != number || ((const uint64_t *)bytes)[1] != ~number)
		fail("a message is wrong or out of order");
}

static inline void queue_round_trip(uint64_t number)
{
	send(number);
	tq_release(&queue);
	expect(-number);
}

static void ping_queue(void)
{
	open_queue(&queue, 0);
	ping_in_memory(queue_round_trip);
}

static void echo_queue(void)
{
	open_queue(&queue, 1);
	print("pingpong: ready\n");
	for (uint64_t number = 1;; number++) {
		expect(number);
		send(-number);
		tq_release(&queue);
	}
}

static inline volatile uint64_t *word_of(unsigned side)
{
	return (volatile uint64_t *)((char *)link.memory + 256 * side);
}

static inline void poll_round_trip(uint64_t number)
{
	*word_of(0) = number;
	while (*word_of(1) != number)
		;
}

static void ping_poll(void)
{
	ping_in_memory(poll_round_trip);
}

static void echo_poll(void)
{
	print("pingpong: ready\n");
	for (uint64_t number = 1;; number++) {
		while (*word_of(0) != number)
			;
		*word_of(1) = number;
	}
}

void guest_main(const void *boot_info)
{
	bool is_ping;

	read_options(boot_info, "pingpong");
	is_ping = option("pingpong=ping");
	if (!is_ping && !option("pingpong=echo"))
		fail("say pingpong=ping or pingpong=echo");
	if (is_ping) {
		uint64_t asked = number_option("pingpong_iterations=", 0);

		if (!asked || asked > MAX_ITERATIONS)
			fail("pingpong_iterations is not 1 to 1000000");
		iterations = asked;
	}
	start_clock();
	if (!option("pingpong_path="))
		play_interrupts(is_ping);
	open_memory();
	if (option("pingpong_path=queue"))
		run_in_user_mode(is_ping ? ping_queue : echo_queue, false);
	if (option("pingpong_path=poll"))
		run_in_user_mode(is_ping ? ping_poll : echo_poll, false);
	fail("pingpong_path is not queue or poll");
}
