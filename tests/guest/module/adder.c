// SPDX-License-Identifier: GPL-2.0
/* A module as a user would write it: it answers each word on channel 3 with the next number. */

#include <linux/module.h>

#include "tandem_mbox.h"

static struct mbox_chan *chan;

static void on_message(struct mbox_client *client, void *message)
{
	static u32 answer;

	answer = *(u32 *)message + 1;
	mbox_send_message(chan, &answer);
}

static struct mbox_client client = { .rx_callback = on_message };

static int __init adder_init(void)
{
	int err;

	chan = tandem_mbox_get_channel(0, 3, 0);
	if (IS_ERR(chan))
		return PTR_ERR(chan);
	client.dev = tandem_mbox_device(chan);
	err = tandem_mbox_bind_client(chan, &client);
	if (err)
		tandem_mbox_put_channel(chan);
	return err;
}

static void __exit adder_exit(void)
{
	tandem_mbox_put_channel(chan);
}

module_init(adder_init);
module_exit(adder_exit);
MODULE_DESCRIPTION("A test client of Tandem's mailbox");
MODULE_LICENSE("GPL");
