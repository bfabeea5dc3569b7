/* SPDX-License-Identifier: GPL-2.0 */
/* Keeps two mbox_pp modules from answering each other's answers. loop_guard.c explains how. */
#ifndef LOOP_GUARD_H
#define LOOP_GUARD_H

#include <linux/mailbox_client.h>

/* Call before binding the client. `send` sends one message, and must not sleep. */
void loop_guard_start(struct mbox_chan *chan, unsigned int channel, int (*send)(void));

/* Call before putting the channel. Until then, messages are answered without marks. May sleep. */
void loop_guard_stop(void);

/* For a message that we did not ask for: answers it, unless it is itself an answer. */
void loop_guard_answer(void);

/* For the answer to a ping of ours. */
void loop_guard_got_answer(void);

/* Call before sending a ping, so that the peer cannot take it for an answer. */
void loop_guard_before_ping(void);

/* Ends all access to the shared memory, whose address may now go to another device. */
void loop_guard_device_removed(void);

#endif
