// SPDX-License-Identifier: Apache-2.0 OR MIT
#define _GNU_SOURCE
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#define GREETING "TANDEM-AGENT-1\n"
#define WATCHING "watching\n"
#define PORT_NAME "tandem.agent\n"

int channel;

void die(const char *what)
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

void read_all(void *bytes, size_t count)
{
	for (ssize_t done; count; count -= done, bytes += done)
		if ((done = read(channel, bytes, count)) <= 0)
			die("cannot read from the host");
}

void send_frame(enum kind kind, uint32_t id, const void *payload, size_t length)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static struct {
		struct header header;
		char payload[CHUNK];
	} frame;

	pthread_mutex_lock(&lock);
	frame.header = (struct header){ kind, id, length };
	memcpy(frame.payload, payload, length);
	write_all(&frame, sizeof(frame.header) + length);
	pthread_mutex_unlock(&lock);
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

void open_channel(bool will_watch)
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
	/* A host that knows nothing of watching skips all that comes before the greeting. */
	if (will_watch)
		write_all(WATCHING GREETING, strlen(WATCHING GREETING));
	else
		write_all(GREETING, strlen(GREETING));
}
