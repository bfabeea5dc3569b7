/*
 * Opens and maps /dev/tandem0 in a loop while another process removes the device. No mapping may
 * survive the removal, not even one that was being made at that moment. It needs two CPUs, and a
 * large shared memory so that the loop spends most of its time inside mmap().
 */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "tandem_linux.h"

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define ROUNDS 30

static sigjmp_buf on_fault;

static void leave_fault(int number)
{
	siglongjmp(on_fault, number);
}

static int is_readable(volatile char *memory)
{
	if (sigsetjmp(on_fault, 1))
		return 0;
	(void)*memory;
	return 1;
}

static void run_on(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK(!sched_setaffinity(0, sizeof(set), &set));
}

static void write_one(const char *path)
{
	int fd = open(path, O_WRONLY);

	CHECK(fd >= 0 && write(fd, "1", 1) == 1 && !close(fd));
}

/* Returns NULL once the device has gone. */
static char *open_and_map(size_t size)
{
	int fd = open("/dev/tandem0", O_RDWR);
	char *memory;

	if (fd < 0) {
		CHECK(errno == ENOENT || errno == ENODEV);
		return NULL;
	}
	memory = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, TANDEM_MAP_MEMORY);
	CHECK(memory != MAP_FAILED || errno == ENODEV);
	close(fd);
	return memory == MAP_FAILED ? NULL : memory;
}

static int mapping_survives_removal(size_t size)
{
	char *last = open_and_map(size), *next;
	int status, survives;

	CHECK(last && is_readable(last));
	if (!fork()) {
		run_on(1);
		write_one("/sys/class/misc/tandem0/device/remove");
		_exit(0);
	}
	while ((next = open_and_map(size))) {
		munmap(last, size);
		last = next;
	}
	CHECK(wait(&status) > 0 && !status);
	survives = is_readable(last);
	munmap(last, size);
	write_one("/sys/bus/pci/rescan");
	return survives;
}

int main(void)
{
	int fd = open("/dev/tandem0", O_RDWR), survivors = 0;
	struct tandem_info info;

	CHECK(!ioctl(fd, TANDEM_IOCTL_INFO, &info) && !close(fd));
	signal(SIGBUS, leave_fault);
	run_on(0);
	for (int round = 0; round < ROUNDS; round++)
		survivors += mapping_survives_removal(info.memory_size);
	printf("%d mappings survived\n", survivors);
	return 0;
}
