// SPDX-License-Identifier: Apache-2.0 OR MIT
/*
 * agent [PROBLEM]
 *
 * Runs the host's commands, one at a time, and sends back their output and
 * status. With PROBLEM it only reports that the guest's set-up has failed.
 * docs/library.md describes the frames.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#define GREETING "TANDEM-AGENT-1\n"
#define PORT_NAME "tandem.agent\n"
/* Linux's limit on one argument, with its NUL. */
#define LONGEST_COMMAND (128 << 10)
/* The largest payload. With its header, it fits in one write to a virtio port. */
#define CHUNK ((32 << 10) - sizeof(struct header))

enum kind { HELLO, RUN, KILL, STDOUT, STDERR, STATUS };

struct header {
	uint32_t kind, id, length;
};

static int channel, child_ended;
static sigset_t original_mask;

/*
 * Reports a fatal error on the console, the only path left to the host. Init then ends the guest.
 */
static _Noreturn void die(const char *what)
{
	fprintf(stderr, "agent: %s: %s\n", what, strerror(errno));
	exit(1);
}

static void write_all(const void *bytes, size_t count)
{
	for (ssize_t done; count; count -= done, bytes += done)
		if ((done = write(channel, bytes, count)) <= 0)
			die("cannot write to the host");
}

static void read_all(void *bytes, size_t count)
{
	for (ssize_t done; count; count -= done, bytes += done)
		if ((done = read(channel, bytes, count)) <= 0)
			die("cannot read from the host");
}

static struct {
	struct header header;
	char payload[CHUNK];
} frame;

static void send_frame(enum kind kind, uint32_t id, size_t length)
{
	frame.header = (struct header){ kind, id, length };
	write_all(&frame, sizeof(frame.header) + length);
}

/* The device node of our virtio port, once the driver has learnt its name. */
static bool find_port(char *path, size_t size)
{
	bool found = false;
	glob_t ports;

	glob("/sys/class/virtio-ports/*/name", 0, NULL, &ports);
	for (size_t i = 0; i < ports.gl_pathc && !found; i++) {
		FILE *file = fopen(ports.gl_pathv[i], "re");
		char name[32] = "";

		found = file && fgets(name, sizeof(name), file) && !strcmp(name, PORT_NAME);
		*strrchr(ports.gl_pathv[i], '/') = 0;
		snprintf(path, size, "/dev%s", strrchr(ports.gl_pathv[i], '/'));
		if (file)
			fclose(file);
	}
	globfree(&ports);
	return found;
}

static void open_channel(void)
{
	bool has_virtio;
	struct termios raw;
	char path[64];
	glob_t bound;

	has_virtio = !glob("/sys/bus/virtio/drivers/virtio_console/virtio[0-9]*", 0, NULL, &bound);
	while (has_virtio && !find_port(path, sizeof(path)))
		usleep(1000);
	if (!has_virtio)
		strcpy(path, "/dev/ttyS1");
	channel = open(path, O_RDWR | O_NOCTTY | O_CLOEXEC);
	if (channel < 0 || (!has_virtio && tcgetattr(channel, &raw)))
		die("no channel to the host: the kernel needs CONFIG_DEVTMPFS, and CONFIG_VIRTIO_PCI "
		    "with CONFIG_VIRTIO_CONSOLE or a second 8250 serial port");
	if (!has_virtio) {
		cfmakeraw(&raw);
		tcsetattr(channel, TCSANOW, &raw);
	}
	/* Remove the device node, so that no command can write to the channel by mistake. */
	unlink(path);
}

static pid_t start(const char *command, int outputs[2])
{
	int pipes[2][2];
	pid_t child;

	if (pipe2(pipes[0], O_CLOEXEC) || pipe2(pipes[1], O_CLOEXEC) || (child = fork()) < 0)
		die("cannot start a command");
	if (child == 0) {
		setsid();
		sigprocmask(SIG_SETMASK, &original_mask, NULL);
		signal(SIGINT, SIG_DFL);
		signal(SIGQUIT, SIG_DFL);
		dup2(pipes[0][1], STDOUT_FILENO);
		dup2(pipes[1][1], STDERR_FILENO);
		execl("/bin/sh", "sh", "-c", "--", command, NULL);
		perror("agent: /bin/sh");
		_exit(127);
	}
	for (int i = 0; i < 2; i++) {
		close(pipes[i][1]);
		outputs[i] = pipes[i][0];
	}
	return child;
}

/* Sends up to `most` bytes from `output`, and returns how many. */
static ssize_t forward(int output, enum kind kind, uint32_t id, size_t most)
{
	ssize_t count = read(output, frame.payload, most < CHUNK ? most : CHUNK);

	if (count > 0)
		send_frame(kind, id, count);
	return count;
}

/*
 * Sends what the command left in the pipe. If a background job still has the pipe open, a child
 * discards its further output.
 */
static void finish_output(int output, enum kind kind, uint32_t id)
{
	struct pollfd pipe = { output, POLLIN, 0 };
	int left = 0;

	ioctl(output, FIONREAD, &left);
	for (ssize_t count = 1; left > 0 && count > 0; left -= count)
		count = forward(output, kind, id, left);
	poll(&pipe, 1, 0);
	if (!(pipe.revents & POLLHUP) && fork() == 0) {
		close(channel);
		while (read(output, frame.payload, CHUNK) > 0)
			;
		_exit(0);
	}
	close(output);
}

/* Returns whether `child` has ended. Also reaps the children that finish_output started. */
static bool reap(pid_t child, int *status)
{
	struct signalfd_siginfo info;
	pid_t ended;

	if (read(child_ended, &info, sizeof(info)) < 0)
		die("cannot wait for a command");
	while ((ended = waitpid(-1, status, WNOHANG)) > 0)
		if (ended == child)
			return true;
	return false;
}

static void run(const char *command, uint32_t id)
{
	int outputs[2], status;
	pid_t child = start(command, outputs);
	struct pollfd fds[] = { { outputs[0], POLLIN, 0 }, { outputs[1], POLLIN, 0 },
				{ channel, POLLIN, 0 }, { child_ended, POLLIN, 0 } };
	struct header request;

	do {
		if (poll(fds, 4, -1) < 0)
			die("cannot wait for a command");
		for (int i = 0; i < 2; i++)
			if (fds[i].revents && forward(outputs[i], STDOUT + i, id, CHUNK) <= 0)
				fds[i].fd = -1;
		/* During a command, the host sends nothing but KILL. */
		if (fds[2].revents) {
			read_all(&request, sizeof(request));
			kill(child, SIGKILL);
			kill(-child, SIGKILL);
		}
	} while (!fds[3].revents || !reap(child, &status));

	for (int i = 0; i < 2; i++)
		finish_output(outputs[i], STDOUT + i, id);
	memcpy(frame.payload, &status, sizeof(status));
	send_frame(STATUS, id, sizeof(status));
}

int main(int argc, char **argv)
{
	static char command[LONGEST_COMMAND];
	struct header request;
	sigset_t children;

	sigemptyset(&children);
	sigaddset(&children, SIGCHLD);
	sigprocmask(SIG_BLOCK, &children, &original_mask);
	child_ended = signalfd(-1, &children, SFD_CLOEXEC);
	if (child_ended < 0)
		die("the kernel needs CONFIG_SIGNALFD");
	open_channel();
	write_all(GREETING, strlen(GREETING));
	snprintf(frame.payload, CHUNK, "%s", argc > 1 ? argv[1] : "");
	send_frame(HELLO, 0, strlen(frame.payload));

	for (;;) {
		read_all(&request, sizeof(request));
		errno = EPROTO;
		if (request.length >= LONGEST_COMMAND)
			die("the host sent too long a command");
		read_all(command, request.length);
		command[request.length] = 0;
		/* Ignore a KILL that arrives after its command has ended. */
		if (request.kind == RUN)
			run(command, request.id);
	}
}
