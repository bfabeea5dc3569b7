// SPDX-License-Identifier: GPL-2.0
/*
 * mbox_pp measures round trips over a mailbox channel. `echo run > /proc/mbox_pp/control`
 * starts an exchange, in which it sends pings and times their answers. At other
 * times it answers the peer's pings.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "ivshmem_regs.h"
#include "loop_guard.h"
#include "tandem_mbox.h"

#define MAX_ITERATIONS 1000000

static unsigned int link;
static unsigned int channel;
static unsigned int iterations = 5000;
static unsigned int timeout_ms = 5000;

/* Guards the binding and the samples; held for a whole exchange. */
static DEFINE_MUTEX(control_lock);
static struct mbox_chan *chan;
static struct mbox_client client;
static struct proc_dir_entry *folder;

/* Guards the exchange against the interrupt handlers. */
static DEFINE_SPINLOCK(exchange_lock);
static struct {
	bool running;
	int result;
	/*
	 * A ping of ours is out, so the next message is its answer and must not be answered.
	 * This outlasts an exchange that timed out, because the answer may still come.
	 */
	bool awaiting_answer;
	unsigned int wanted;
	/* Time stamps in nanoseconds: one at the first ping, then one at each answer. */
	unsigned int stamped;
	u64 *stamps;
} exchange;
static DECLARE_COMPLETION(exchange_over);

static void end_exchange(int result)
{
	if (!exchange.running)
		return;
	exchange.running = false;
	exchange.result = result;
	complete(&exchange_over);
}

static int send(void)
{
	static u32 word = 1;

	return min(mbox_send_message(chan, &word), 0);
}

static void stamp_and_ping(void)
{
	int err;

	exchange.stamps[exchange.stamped++] = ktime_get_ns();
	if (exchange.stamped > exchange.wanted) {
		end_exchange(0);
		return;
	}
	err = send();
	exchange.awaiting_answer = !err;
	if (err)
		end_exchange(err);
}

static void on_message(struct mbox_client *cl, void *message)
{
	guard(spinlock_irqsave)(&exchange_lock);
	if (!exchange.awaiting_answer) {
		loop_guard_answer();
		return;
	}
	loop_guard_got_answer();
	exchange.awaiting_answer = false;
	if (exchange.running)
		stamp_and_ping();
}

static int on_link_change(struct notifier_block *nb, unsigned long event, void *unused)
{
	guard(spinlock_irqsave)(&exchange_lock);
	if (event != TANDEM_MBOX_PEER_LOST)
		return NOTIFY_OK;
	exchange.awaiting_answer = false;
	if (tandem_mbox_device_removed(chan)) {
		loop_guard_device_removed();
		end_exchange(-ENODEV);
	} else {
		end_exchange(-ECONNRESET);
	}
	return NOTIFY_OK;
}

static struct notifier_block link_notifier = { .notifier_call = on_link_change };

static void unbind(void)
{
	if (!chan)
		return;
	loop_guard_stop();
	tandem_mbox_unregister_notifier(chan, &link_notifier);
	tandem_mbox_put_channel(chan);
	chan = NULL;
}

static int bind(void)
{
	struct mbox_chan *found;
	int err;

	found = tandem_mbox_get_channel(link, channel, TANDEM_MBOX_DOORBELL);
	if (IS_ERR(found)) {
		pr_err("cannot get channel %u of mailbox %u: %pe\n", channel, link, found);
		return PTR_ERR(found);
	}
	chan = found;
	client.dev = tandem_mbox_device(chan);
	client.rx_callback = on_message;
	loop_guard_start(chan, channel, send);
	err = tandem_mbox_register_notifier(chan, &link_notifier) ?:
	      tandem_mbox_bind_client(chan, &client);
	if (err)
		unbind();
	return err;
}

/* Waits for the exchange to end. Gives up only if a whole timeout_ms passes without an answer. */
static int wait_for_exchange(void)
{
	unsigned int before;
	long left;

	do {
		before = READ_ONCE(exchange.stamped);
		left = wait_for_completion_interruptible_timeout(&exchange_over,
								 msecs_to_jiffies(timeout_ms));
	} while (!left && READ_ONCE(exchange.stamped) != before);

	guard(spinlock_irqsave)(&exchange_lock);
	end_exchange(left ? -EINTR : -ETIMEDOUT);
	return exchange.result;
}

static void report(int result)
{
	unsigned int made = max(exchange.stamped, 1u) - 1;
	u64 lasted, each;

	if (result == -ETIMEDOUT) {
		pr_err("gave up after %u iterations: the peer is silent for %u ms%s\n", made,
		       timeout_ms, tandem_mbox_peer_attached(chan) ? "" : " (none is attached)");
	} else if (result == -ECONNRESET) {
		pr_err("gave up after %u iterations: the peer left\n", made);
	} else if (result == -ENODEV) {
		pr_err("gave up after %u iterations: the device was removed\n", made);
	} else if (result) {
		pr_err("gave up after %u iterations: %pe\n", made, ERR_PTR(result));
	} else {
		lasted = exchange.stamps[made] - exchange.stamps[0];
		each = div_u64(lasted, made);
		pr_info("made %u iterations, lasted %llu usecs\n", made,
			div_u64(lasted, NSEC_PER_USEC));
		pr_info("latency %llu us (%llu ns)\n", div_u64(each, NSEC_PER_USEC), each);
	}
}

static int run(void)
{
	unsigned int wanted = READ_ONCE(iterations);
	u64 *stamps;
	int result;

	if (!chan)
		return -ENODEV;
	stamps = kvcalloc(wanted + 1, sizeof(*stamps), GFP_KERNEL);
	if (!stamps)
		return -ENOMEM;
	reinit_completion(&exchange_over);
	scoped_guard(spinlock_irqsave, &exchange_lock) {
		swap(exchange.stamps, stamps);
		exchange.stamped = 0;
		exchange.wanted = wanted;
		exchange.running = true;
		/* If the removal comes after this check, on_link_change() ends the exchange. */
		if (tandem_mbox_device_removed(chan)) {
			end_exchange(-ENODEV);
			break;
		}
		loop_guard_before_ping();
		/*
		 * If an earlier ping is still out, let its answer start this exchange, or two
		 * messages would circulate. That is safe on a mailbox, which holds a ping
		 * until a peer attaches. ivshmem drops such a ping, so there we send another.
		 */
		if (!exchange.awaiting_answer || to_pci_dev(client.dev)->device == IVSHMEM_PCI_DEVICE)
			stamp_and_ping();
	}
	kvfree(stamps);
	result = wait_for_exchange();
	report(result);
	return result;
}

static ssize_t control_write(struct file *file, const char __user *text, size_t length, loff_t *at)
{
	char command[8] = "";
	int err;

	if (length >= sizeof(command))
		return -EINVAL;
	if (copy_from_user(command, text, length))
		return -EFAULT;
	if (!sysfs_streq(command, "run"))
		return -EINVAL;
	if (!mutex_trylock(&control_lock))
		return -EBUSY;
	err = run();
	mutex_unlock(&control_lock);
	return err ?: length;
}

static const struct proc_ops control_ops = { .proc_write = control_write };

static void *samples_at(loff_t index)
{
	return index < exchange.stamped ? &exchange.stamps[index] : NULL;
}

static void *samples_start(struct seq_file *seq, loff_t *index)
{
	mutex_lock(&control_lock);
	return samples_at(*index);
}

static void *samples_next(struct seq_file *seq, void *stamp, loff_t *index)
{
	return samples_at(++*index);
}

static void samples_stop(struct seq_file *seq, void *stamp)
{
	mutex_unlock(&control_lock);
}

static int samples_show(struct seq_file *seq, void *stamp)
{
	seq_printf(seq, "%llu\n", *(u64 *)stamp);
	return 0;
}

static const struct seq_operations samples_ops = {
	.start = samples_start,
	.next = samples_next,
	.stop = samples_stop,
	.show = samples_show,
};

/* Writing `link` or `channel` binds to the new channel, or to the old one again if that fails. */
static int set_address(const char *value, const struct kernel_param *param)
{
	unsigned int *field = param->arg, old;
	int err;

	if (!mutex_trylock(&control_lock))
		return -EBUSY;
	old = *field;
	err = param_set_uint(value, param);
	if (!err && folder) {
		bool was_awaiting;

		unbind();
		was_awaiting = exchange.awaiting_answer;
		/* An answer can still reach us only if we stay on the same channel. */
		exchange.awaiting_answer &= *field == old;
		err = bind();
		if (err) {
			*field = old;
			exchange.awaiting_answer = was_awaiting;
			bind();
		}
	}
	mutex_unlock(&control_lock);
	return err;
}

static int set_iterations(const char *value, const struct kernel_param *param)
{
	return param_set_uint_minmax(value, param, 1, MAX_ITERATIONS);
}

module_param_call(link, set_address, param_get_uint, &link, 0644);
MODULE_PARM_DESC(link, "which mailbox, in the order of --mbox-peer (default 0)");
module_param_call(channel, set_address, param_get_uint, &channel, 0644);
MODULE_PARM_DESC(channel, "which channel, 0 to 7 (default 0)");
module_param_call(iterations, set_iterations, param_get_uint, &iterations, 0644);
MODULE_PARM_DESC(iterations, "iterations in an exchange, 1 to 1000000 (default 5000)");
module_param(timeout_ms, uint, 0644);
MODULE_PARM_DESC(timeout_ms, "silence after which an exchange gives up (default 5000)");

static void mbox_pp_exit(void)
{
	proc_remove(folder);
	guard(mutex)(&control_lock);
	folder = NULL;
	unbind();
	kvfree(exchange.stamps);
}

static int __init mbox_pp_init(void)
{
	int err = -ENOMEM;

	scoped_guard(mutex, &control_lock) {
		folder = proc_mkdir(KBUILD_MODNAME, NULL);
		if (folder && proc_create("control", 0200, folder, &control_ops) &&
		    proc_create_seq("samples", 0444, folder, &samples_ops))
			err = bind();
	}
	if (err)
		mbox_pp_exit();
	return err;
}

module_init(mbox_pp_init);
module_exit(mbox_pp_exit);

MODULE_DESCRIPTION("Ping-pong over Tandem's mailbox");
MODULE_LICENSE("GPL");
