/* Checks /dev/tandem0 from inside, in step with tests/linux/programs.rs, which is the peer. */
#define _GNU_SOURCE
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/wait.h>

#include "tandem_linux.h"
#include "tandem_regs.h"

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define FAILS(call, cause) CHECK((long)(call) == -1 && errno == (cause))

static int open_device(int flags)
{
	return open("/dev/tandem0", O_RDWR | flags);
}

static int claim(int fd, unsigned channel, unsigned flags, uint64_t life_offset)
{
	return ioctl(fd, TANDEM_IOCTL_CLAIM, &(struct tandem_claim){ channel, flags, life_offset, 0, 0 });
}

static void *map(int fd, size_t size, int flags, off_t offset)
{
	return mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, offset);
}

static void refusals(int fd, uint64_t size)
{
	struct tandem_events events;
	int other = open_device(O_NONBLOCK);

	FAILS(claim(other, 0, 0, 0), EBUSY);
	FAILS(claim(other, 2, 0, 0), EBUSY);
	FAILS(claim(other, 8, 0, 0), EINVAL);
	FAILS(claim(other, 3, 4, 0), EINVAL);
	FAILS(claim(other, 3, TANDEM_CLAIM_LIFE, size), EINVAL);
	FAILS(claim(other, 3, TANDEM_CLAIM_LIFE, 2), EINVAL);
	FAILS(ioctl(other, TANDEM_IOCTL_BIND, &(struct tandem_bind){ 2, -1 }), EINVAL);
	FAILS(ioctl(fd, TANDEM_IOCTL_BIND, &(struct tandem_bind){ 2, fd }), EINVAL);
	FAILS(ioctl(fd, TANDEM_IOCTL_INFO, NULL), EFAULT);
	FAILS(ioctl(fd, TCGETS, &events), ENOTTY);
	FAILS(read(other, &events, sizeof(events)), EAGAIN);
	FAILS(read(other, &events, 8), EINVAL);
	FAILS(map(fd, 8192, MAP_SHARED, TANDEM_MAP_DOORBELLS), EINVAL);
	FAILS(map(fd, size, MAP_SHARED, TANDEM_MAP_MEMORY + 4096), EINVAL);
	FAILS(map(fd, 4096, MAP_PRIVATE, TANDEM_MAP_MEMORY), EINVAL);
	close(other);
}

static struct tandem_events next_events(int fd)
{
	struct tandem_events events;

	CHECK(read(fd, &events, sizeof(events)) == sizeof(events));
	return events;
}

int main(void)
{
	int fd = open_device(0), counter = eventfd(0, 0), epoll = epoll_create1(0), status;
	struct epoll_event event = { .events = EPOLLIN };
	struct tandem_info info;
	volatile uint32_t *doorbells, *memory;
	eventfd_t count;

	CHECK(!ioctl(fd, TANDEM_IOCTL_INFO, &info) && info.link == TANDEM_LINK_IS_ATTACHED);
	printf("%u channels, side %u, mode %u, %llu bytes\n", info.channels, info.side, info.mode, info.memory_size);
	CHECK((doorbells = map(fd, 4096, MAP_SHARED, TANDEM_MAP_DOORBELLS)) != MAP_FAILED);
	CHECK((memory = map(fd, info.memory_size, MAP_SHARED, TANDEM_MAP_MEMORY)) != MAP_FAILED);
	CHECK(!system("grep -q \"$(sed -n '3s/^0x0*\\([^ ]*\\).*/\\1/p' "
		      "/sys/class/misc/tandem0/device/resource)-.*write-back\" /sys/kernel/debug/x86/pat_memtype_list"));

	/* The peer rang before we started, and then rings at each answer. */
	CHECK(!claim(fd, 2, 0, 0) && !ioctl(fd, TANDEM_IOCTL_BIND, &(struct tandem_bind){ 2, counter }));
	refusals(fd, info.memory_size);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, counter, &event));
	for (uint32_t round = 1; round <= 50; round++) {
		CHECK(epoll_wait(epoll, &event, 1, -1) == 1 && !eventfd_read(counter, &count) && count == 1);
		CHECK(memory[info.memory_size / 4 - 1] == round);
		memory[0] = round;
		doorbells[TANDEM_DOORBELL_DATA(2) / 4] = 1;
	}
	while (next_events(fd).tx_done != 1 << 2)
		;
	doorbells[TANDEM_DOORBELL_DATA(2) / 4] = 1;
	while (next_events(fd).link != (TANDEM_LINK_HAS_CHANGED | TANDEM_LINK_HAS_LOST_PEER))
		;

	CHECK(!system("echo 1 >/sys/class/misc/tandem0/device/remove"));
	FAILS(read(fd, &info, sizeof(info)), ENODEV);
	FAILS(claim(fd, 3, 0, 0), ENODEV);
	fflush(stdout);
	if (!fork())
		return memory[0];
	CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGBUS);
	close(fd);
	return system("! dmesg | grep -E 'WARNING|BUG'") != 0;
}
