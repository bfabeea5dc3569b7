/*
 * pressure MIB [STEP]...
 *
 * Fills MIB of memory with a pattern, takes the steps, and exits with 1 if the pattern has changed.
 *
 *   both=SECONDS   one thread walks the pages beside one that only computes; prints the work of each
 *   walk=SECONDS   the walker alone
 *   check          compares every word
 *   say=TEXT       prints a line
 */
#include <err.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORDS_IN_PAGE 512

static uint64_t *memory;
static size_t pages;
static atomic_bool is_over;

static uint64_t pattern(size_t word)
{
	return (word + 1) * 0x9e3779b97f4a7c15;
}

static void check_page(size_t page)
{
	for (size_t word = page * WORDS_IN_PAGE; word < (page + 1) * WORDS_IN_PAGE; word++)
		if (((volatile uint64_t *)memory)[word] != pattern(word))
			errx(1, "word %zu has changed", word);
}

/* It goes round and round, so the host always lacks the page that comes next. */
static void *walk(void *done)
{
	static size_t page;

	for (; !is_over; ++*(volatile uint64_t *)done, page = (page + 1) % pages) {
		check_page(page);
		((volatile uint64_t *)memory)[page * WORDS_IN_PAGE] = pattern(page * WORDS_IN_PAGE);
	}
	return NULL;
}

static void *compute(void *done)
{
	for (volatile uint64_t state = 1; !is_over; ++*(volatile uint64_t *)done)
		for (int i = 0; i < 1000; i++)
			state = state * 6364136223846793005 + 1;
	return NULL;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void run(const char *name, int threads, int seconds)
{
	void *(*const jobs[])(void *) = { walk, compute };
	uint64_t done[2] = { 0, 0 };
	pthread_t ids[2];
	double took = now();

	is_over = 0;
	for (int i = 0; i < threads; i++)
		if (pthread_create(&ids[i], NULL, jobs[i], &done[i]))
			errx(1, "cannot start a thread");
	nanosleep(&(struct timespec){ seconds, 0 }, NULL);
	is_over = 1;
	took = now() - took;
	for (int i = 0; i < threads; i++)
		pthread_join(ids[i], NULL);
	printf("%s: %.1f pages and %.1f sums a second\n", name, done[0] / took, done[1] / took);
}

int main(int argc, char **argv)
{
	pages = argc > 1 ? 256 * atoi(argv[1]) : 0;
	if (!pages || !(memory = aligned_alloc(4096, 4096 * pages)))
		errx(2, "cannot allocate that");
	for (size_t word = 0; word < pages * WORDS_IN_PAGE; word++)
		memory[word] = pattern(word);
	for (argv += 2; *argv; argv++, fflush(stdout)) {
		if (!strncmp(*argv, "both=", 5))
			run("both", 2, atoi(*argv + 5));
		else if (!strncmp(*argv, "walk=", 5))
			run("walk", 1, atoi(*argv + 5));
		else if (!strncmp(*argv, "say=", 4))
			puts(*argv + 4);
		else if (strcmp(*argv, "check"))
			errx(2, "there is no step %s", *argv);
		else
			for (size_t page = 0; page < pages; page++)
				check_page(page);
	}
	return 0;
}
