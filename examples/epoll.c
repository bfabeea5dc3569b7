// SPDX-License-Identifier: Apache-2.0 OR MIT
/*
 * A Linux guest's event loop with a queue in it. Prints each message of
 * channel 1 until an empty one comes. In the other guest: echo hello | tq cat
 *
 *   gcc -static -Iguest/include examples/epoll.c -o epoll
 */
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <sys/epoll.h>

#include "tandem_linux.h"

int main(void)
{
	struct tq_linux end;
	struct epoll_event event = { .events = EPOLLIN };
	int epoll = epoll_create1(0), error = tq_linux_open(&end, "/dev/tandem0", 1);

	if (error)
		errx(1, "cannot open the queue: %s", tq_strerror(error));
	if (epoll_ctl(epoll, EPOLL_CTL_ADD, end.fd, &event))
		err(1, "epoll");

	for (;;) {
		const void *message = NULL;
		size_t length = 0;

		while (!(error = tq_peek(&end.queue, &message, &length, 0))) {
			fwrite(message, 1, length, stdout);
			tq_release(&end.queue);
			if (!length)
				return 0;
		}
		if (error != TQ_TIMED_OUT)
			errx(1, "%s", tq_strerror(error));
		fflush(stdout);
		/* The last step before sleeping. If work came meanwhile, only look at the other sources. */
		epoll_wait(epoll, &event, 1, tq_arm(&end.queue, TQ_MESSAGE) ? -1 : 0);
	}
}
