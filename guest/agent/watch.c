// SPDX-License-Identifier: Apache-2.0 OR MIT
#define _GNU_SOURCE
#include "watch.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "channel.h"

/* A read of /dev/kmsg fails unless the whole record fits. Linux 6.1 allows it 8 KiB. */
#define LONGEST_RECORD (8 << 10)
/* More than the largest log holds. Only a flood from another CPU keeps a reader busy for longer. */
#define MOST_RECORDS (1 << 20)
#define KMEMLEAK "/sys/kernel/debug/kmemleak"
/* kmemleak reports no object that is younger than this; see MSECS_MIN_AGE in mm/kmemleak.c. */
#define KMEMLEAK_MIN_AGE_S 5

enum { IS_DEBUG_KERNEL = 1, LOCKDEP_IS_OFF = 2 };

static int kmsg = -1;
static pthread_mutex_t kmsg_lock = PTHREAD_MUTEX_INITIALIZER;
static long uevents_at_last_check;

/* The number after `label` in a file, or -1. */
static long read_number(const char *path, const char *label)
{
	char text[8192], *found;
	int file = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t count = file < 0 ? -1 : read(file, text, sizeof(text) - 1);

	if (file >= 0)
		close(file);
	if (count <= 0)
		return -1;
	text[count] = 0;
	found = strstr(text, label);
	return found ? strtol(found + strlen(label), NULL, 10) : -1;
}

static bool write_text(const char *path, const char *text)
{
	int file = open(path, O_WRONLY | O_CLOEXEC);
	bool is_written = file >= 0 && write(file, text, strlen(text)) > 0;

	if (file >= 0)
		close(file);
	return is_written;
}

static void send_log(void)
{
	static char records[CHUNK];
	size_t length = 0;

	pthread_mutex_lock(&kmsg_lock);
	for (int i = 0; i < MOST_RECORDS; i++) {
		ssize_t count = read(kmsg, records + length, sizeof(records) - length);

		/* Records were overwritten. The host sees that in the sequence numbers. */
		if (count < 0 && errno == EPIPE)
			continue;
		if (count <= 0)
			break;
		length += count;
		if (sizeof(records) - length < LONGEST_RECORD) {
			send_frame(LOG, 0, records, length);
			length = 0;
		}
	}
	if (length)
		send_frame(LOG, 0, records, length);
	pthread_mutex_unlock(&kmsg_lock);
}

static void *follow_log(void *unused)
{
	struct pollfd readable = { kmsg, POLLIN, 0 };

	/* A program that floods the log must not get ahead of its reader. */
	pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ 1 });
	for (;;)
		if (poll(&readable, 1, -1) > 0)
			send_log();
	return unused;
}

void send_state(void)
{
	/* These are read before the log, so that each mark's report is sent before the mark. */
	long taint = read_number("/proc/sys/kernel/tainted", "");
	uint32_t state[2] = { taint < 0 ? 0 : taint, 0 };
	struct utsname names;

	if (read_number("/proc/lockdep_stats", " debug_locks:") == 0)
		state[1] |= LOCKDEP_IS_OFF;
	if (!uname(&names) && strstr(names.release, "-tandem-debug"))
		state[1] |= IS_DEBUG_KERNEL;
	send_log();
	send_frame(STATE, 0, state, sizeof(state));
}

void start_watching(void)
{
	pthread_t thread;

	uevents_at_last_check = read_number("/sys/kernel/uevent_seqnum", "");
	kmsg = open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	send_state();
	if (kmsg >= 0 && (errno = pthread_create(&thread, NULL, follow_log, NULL)))
		die("cannot follow the kernel's log");
}

static void send_leaks(void)
{
	char line[512];
	FILE *leaks;

	/* An object counts as leaked once a second scan finds it unchanged. */
	if (!write_text(KMEMLEAK, "scan"))
		return;
	sleep(KMEMLEAK_MIN_AGE_S);
	write_text(KMEMLEAK, "scan");
	leaks = fopen(KMEMLEAK, "re");
	if (!leaks)
		return;
	while (fgets(line, sizeof(line), leaks))
		send_frame(LEAKS, 0, line, strlen(line));
	fclose(leaks);
}

void check_kernel(void)
{
	long uevents = read_number("/sys/kernel/uevent_seqnum", "");

	/*
	 * A module or a device has come or gone, and may have left RCU callbacks behind. Waiting for
	 * those takes a grace period, which other runs are spared. The file came with Linux 6.7.
	 */
	if (uevents != uevents_at_last_check)
		write_text("/sys/module/rcutree/parameters/do_rcu_barrier", "1");
	uevents_at_last_check = uevents;
	send_leaks();
	send_state();
}
