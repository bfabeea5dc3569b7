// SPDX-License-Identifier: Apache-2.0 OR MIT
/* tq: a link's message queue from the shell. */
#define _GNU_SOURCE
#include <err.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "tandem_linux.h"

#define USAGE_STATUS 2
#define TIMED_OUT_STATUS 124
#define WARM_UP 100
#define CLOSE_TIMEOUT_NS 2000000000ull

static const char usage[] =
	"Usage: tq [OPTION]... COMMAND\n"
	"\n"
	"  cat          pipes standard input to the other guest, and waits until it has taken all\n"
	"  cat -l       writes what the other guest pipes to standard output\n"
	"  echo         sends each message back, until the other end says that it is done\n"
	"  ping         times round trips to an echo\n"
	"  sink         takes messages and checks their order, until the other end is done\n"
	"  throughput   times messages to a sink\n"
	"  wipe         empties the channel; the other guest must not have it open\n"
	"\n"
	"  -d DEVICE    the link (/dev/tandem0)\n"
	"  -c CHANNEL   0 to 7 (1; mbox_pp has 0)\n"
	"  -p POLICY    adaptive, interrupts or polling (adaptive)\n"
	"  -t SECONDS   gives up with status 124 after waiting this long for the other end\n"
	"  -n COUNT     messages to time (5000)\n"
	"  -s BYTES     their size, 8 or more (64)\n"
	"  -e           echo and ping sleep in epoll\n"
	"  -r           ping prints each time, in nanoseconds\n";

static const char *device = "/dev/tandem0";
static unsigned long channel = 1, count = 5000, size = 64;
static uint64_t timeout = TQ_FOREVER;
static bool listens, prints_samples, uses_epoll;
static struct tq_linux end;
static struct tq *const queue = &end.queue;

/* Exits if `result` is a queue error. The driver then tells the other end that we have gone. */
static long check(long result)
{
	if (result == TQ_SYSTEM)
		err(1, "%s, channel %lu", device, channel);
	if (result < 0)
		errx(result == TQ_TIMED_OUT ? TIMED_OUT_STATUS : 1, "%s, channel %lu: %s%s", device, channel,
		     tq_strerror(result), result == TQ_CORRUPT ? "; `tq wipe` empties it" : "");
	return result;
}

static void *allocate(size_t items, size_t each)
{
	void *memory = calloc(items, each);

	if (!memory)
		err(1, "cannot allocate %zu times %zu bytes", items, each);
	return memory;
}

static void sleep_in_epoll(void)
{
	static int epoll = -1;
	struct epoll_event event = { .events = EPOLLIN };
	int woken;

	if (epoll < 0 && ((epoll = epoll_create1(0)) < 0 || epoll_ctl(epoll, EPOLL_CTL_ADD, end.fd, &event)))
		err(1, "epoll");
	if (!tq_arm(queue, TQ_MESSAGE))
		return;
	woken = epoll_wait(epoll, &event, 1, timeout == TQ_FOREVER ? -1 : (int)(timeout / 1000000));
	check(woken ? 0 : TQ_TIMED_OUT);
}

/*
 * Waits for a message and returns its length. An empty message marks the end of an exchange, and is
 * released here. The caller releases any other.
 */
static size_t next_message(const void **bytes)
{
	size_t length = 0;
	int error = TQ_TIMED_OUT;

	while (uses_epoll && error == TQ_TIMED_OUT) {
		sleep_in_epoll();
		error = tq_peek(queue, bytes, &length, 0);
	}
	check(uses_epoll ? error : tq_peek(queue, bytes, &length, timeout));
	if (!length)
		tq_release(queue);
	return length;
}

/* Sends the empty message that ends an exchange, and waits until the other end has taken it. */
static void finish(void)
{
	check(tq_send(queue, "", 0, timeout));
	check(tq_drain(queue, timeout));
}

/*
 * Closes the queue, and waits until the other end has closed too. Otherwise the next tq on this
 * side could open in time to see that end close, and conclude that its own peer had gone. An end
 * that is not tq may stay open, so the wait is short.
 */
static void close_and_wait(void)
{
	uint32_t life = TQ__LOAD(&queue->peer->life, ACQUIRE);
	uint64_t deadline = queue->platform->now() + CLOSE_TIMEOUT_NS;

	tq_close(queue);
	while (life % 2 && TQ__LOAD(&queue->peer->life, ACQUIRE) == life && queue->platform->now() < deadline)
		usleep(200);
}

/*
 * cat_out and cat_in copy through a buffer, because a shared folder's file system cannot read or
 * write device memory.
 */
static void cat_out(void)
{
	/* Several chunks fit in the ring, so that both ends can work at once. */
	size_t chunk = tq_largest_message(queue) / 4;
	char *buffer = allocate(chunk, 1);

	for (ssize_t length; (length = read(STDIN_FILENO, buffer, chunk));) {
		if (length < 0)
			err(1, "standard input");
		check(tq_send(queue, buffer, length, timeout));
	}
	finish();
}

static void cat_in(void)
{
	char *buffer = allocate(tq_largest_message(queue), 1);
	const void *bytes;

	for (size_t length; (length = next_message(&bytes)); tq_release(queue)) {
		memcpy(buffer, bytes, length);
		for (size_t done = 0; done < length;) {
			ssize_t written = write(STDOUT_FILENO, buffer + done, length - done);

			if (written < 0)
				err(1, "standard output");
			done += written;
		}
	}
}

static void cat(void)
{
	listens ? cat_in() : cat_out();
}

static void echo(void)
{
	const void *bytes;

	for (size_t length; (length = next_message(&bytes)); tq_release(queue))
		check(tq_send(queue, bytes, length, timeout));
}

static int by_value(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void ping(void)
{
	uint64_t *samples = allocate(WARM_UP + count, sizeof(*samples)), *message = allocate(size, 1);
	uint64_t last = queue->platform->now();

	for (size_t i = 0; i < WARM_UP + count; i++) {
		const void *answer;

		*message = i;
		check(tq_send(queue, message, size, timeout));
		if (next_message(&answer) != size || memcmp(answer, message, size))
			errx(1, "the answer to message %zu differs from it", i);
		tq_release(queue);
		samples[i] = queue->platform->now() - last;
		last += samples[i];
	}
	finish();
	samples += WARM_UP;
	for (size_t i = 0; i < count && prints_samples; i++)
		printf("%ju\n", (uintmax_t)samples[i]);
	qsort(samples, count, sizeof(*samples), by_value);
	fprintf(prints_samples ? stderr : stdout, "%lu round trips of %lu bytes: p50 %.2f us, p99 %.2f us\n", count,
		size, samples[(count - 1) / 2] / 1e3, samples[(count * 99 - 1) / 100] / 1e3);
}

static void sink(void)
{
	char *copy = allocate(tq_largest_message(queue), 1);
	const void *bytes;
	uint64_t taken = 0;

	for (size_t length; (length = next_message(&bytes)); tq_release(queue), taken++) {
		memcpy(copy, bytes, length);
		if (length < sizeof(taken) || memcmp(copy, &taken, sizeof(taken)))
			errx(1, "message %ju is out of order", (uintmax_t)taken);
	}
	printf("%ju messages, in order\n", (uintmax_t)taken);
}

static void throughput(void)
{
	uint64_t *message = allocate(size, 1), start = queue->platform->now();
	double seconds;

	for (*message = 0; *message < count; ++*message)
		check(tq_send(queue, message, size, timeout));
	finish();
	seconds = (queue->platform->now() - start) / 1e9;
	printf("%lu messages of %lu bytes: %.0f a second, %.1f MB/s\n", count, size, count / seconds,
	       count / seconds * size / 1e6);
}

static unsigned long number(int option, unsigned long least, unsigned long most)
{
	char *rest;
	unsigned long value = strtoul(optarg, &rest, 10);

	if (rest == optarg || *rest || value < least || value > most)
		errx(USAGE_STATUS, "-%c takes %lu to %lu, not \"%s\"", option, least, most, optarg);
	return value;
}

static enum tq_policy_kind policy_called(const char *name)
{
	static const char *const names[] = {
		[TQ_ADAPTIVE] = "adaptive", [TQ_INTERRUPTS] = "interrupts", [TQ_POLLING] = "polling"
	};

	for (size_t kind = 0; kind < sizeof(names) / sizeof(*names); kind++)
		if (!strcmp(name, names[kind]))
			return kind;
	errx(USAGE_STATUS, "-p takes adaptive, interrupts or polling, not \"%s\"", name);
}

int main(int argc, char **argv)
{
	static const struct option long_options[] = { { "help", no_argument, NULL, 'h' }, { 0 } };
	static const struct {
		const char *name;
		void (*run)(void);
	} commands[] = { { "cat", cat }, { "echo", echo }, { "ping", ping }, { "sink", sink },
			 { "throughput", throughput } };
	enum tq_policy_kind policy = TQ_ADAPTIVE;
	const char *command;

	for (int option; (option = getopt_long(argc, argv, "c:d:ehln:p:rs:t:", long_options, NULL)) != -1;) {
		switch (option) {
		case 'c': channel = number(option, 0, 7); break;
		case 'd': device = optarg; break;
		case 'e': uses_epoll = true; break;
		case 'l': listens = true; break;
		case 'n': count = number(option, 1, 1000000000); break;
		case 'p': policy = policy_called(optarg); break;
		case 'r': prints_samples = true; break;
		case 's': size = number(option, 8, 1 << 30); break;
		case 't': timeout = number(option, 0, 1000000) * 1000000000; break;
		case 'h': return fputs(usage, stdout) < 0;
		default: return fputs(usage, stderr), USAGE_STATUS;
		}
	}
	command = optind + 1 == argc ? argv[optind] : "";
	if (!strcmp(command, "wipe"))
		return check(tq_linux_wipe(device, channel));
	for (size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++) {
		if (strcmp(command, commands[i].name))
			continue;
		check(tq_linux_open(&end, device, channel));
		tq_set_policy(queue, tq_policy_of(policy));
		commands[i].run();
		close_and_wait();
		if (fflush(stdout))
			err(1, "standard output");
		return 0;
	}
	return fputs(usage, stderr), USAGE_STATUS;
}
