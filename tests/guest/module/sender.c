// SPDX-License-Identifier: GPL-2.0
/*
 * A client on channel 3 that logs everything the controller tells it. Writing a number below 100
 * to /proc/sender sends that word, and the write fails if mbox_send_message() does.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/module.h>
#include <linux/proc_fs.h>

#include "tandem_mbox.h"

#define RETRY 100

static struct mbox_chan *chan;
static struct mbox_client client;
static struct proc_dir_entry *entry;
/* The framework queues pointers, so each word has a place of its own. */
static u32 words[2 * RETRY];

module_param_named(block, client.tx_block, bool, 0);
static bool retry;
module_param(retry, bool, 0);
MODULE_PARM_DESC(retry, "after a failure, send the word plus 100 from tx_done until that succeeds");
static unsigned int failed_retries;
module_param(failed_retries, uint, 0444);

static void on_tx_done(struct mbox_client *cl, void *message, int result)
{
	u32 word = *(u32 *)message;

	if (result && word >= RETRY)
		failed_retries++;
	else
		pr_info("%u ended with %d\n", word, result);
	if (result && retry)
		mbox_send_message(chan, &words[word % RETRY + RETRY]);
}

static int on_link_change(struct notifier_block *nb, unsigned long event, void *unused)
{
	WARN_ON(!irqs_disabled());
	if (event == TANDEM_MBOX_PEER_LOST)
		pr_info("lost, attached %d\n", tandem_mbox_peer_attached(chan));
	return NOTIFY_OK;
}

static struct notifier_block notifier = { .notifier_call = on_link_change };

static ssize_t send(struct file *file, const char __user *text, size_t length, loff_t *at)
{
	unsigned int word;
	int err = kstrtouint_from_user(text, length, 10, &word);

	if (err)
		return err;
	err = mbox_send_message(chan, &words[word % RETRY]);
	return err < 0 ? err : length;
}

static const struct proc_ops operations = { .proc_write = send };

static void sender_exit(void)
{
	proc_remove(entry);
	tandem_mbox_unregister_notifier(chan, &notifier);
	tandem_mbox_put_channel(chan);
}

static int __init sender_init(void)
{
	int i, err;

	for (i = 0; i < ARRAY_SIZE(words); i++)
		words[i] = i;
	chan = tandem_mbox_get_channel(0, 3, 0);
	if (IS_ERR(chan))
		return PTR_ERR(chan);
	client.dev = tandem_mbox_device(chan);
	client.tx_done = on_tx_done;
	err = tandem_mbox_register_notifier(chan, &notifier) ?: tandem_mbox_bind_client(chan, &client);
	if (!err) {
		entry = proc_create("sender", 0200, NULL, &operations);
		err = entry ? 0 : -ENOMEM;
	}
	if (err)
		sender_exit();
	return err;
}

module_init(sender_init);
module_exit(sender_exit);
MODULE_DESCRIPTION("A test client that logs the results of its messages");
MODULE_LICENSE("GPL");
