/* The probe's command-line options, clock and console reports. */
#include "kit.h"

#define PVH_CMDLINE 24
#define KVM_CLOCK_MSR 0x4b564d01

static const char *cmdline;

/* KVM fills this in; we need only its scale from TSC ticks to nanoseconds. */
static volatile struct {
	uint32_t version, unused[5], multiplier;
	int8_t shift;
} clock __attribute__((aligned(32)));

void read_options(const void *boot_info, const char *first)
{
	const char *found;

	cmdline = *(const char **)((uintptr_t)boot_info + PVH_CMDLINE);
	for (found = option(first) ?: cmdline; found > cmdline && found[-1] != ' ';)
		found--;
	cmdline = found;
}

const char *option(const char *prefix)
{
	for (const char *text = cmdline; *text; text++) {
		size_t same = 0;

		while (prefix[same] && prefix[same] == text[same])
			same++;
		if (!prefix[same])
			return text + same;
	}
	return NULL;
}

uint64_t number_option(const char *prefix, uint64_t otherwise)
{
	const char *digits = option(prefix);
	uint64_t value = 0;

	if (!digits)
		return otherwise;
	for (; *digits >= '0' && *digits <= '9'; digits++)
		value = value < UINT64_MAX / 10 ? value * 10 + *digits - '0' : UINT64_MAX;
	return value;
}

void start_clock(void)
{
	write_msr(KVM_CLOCK_MSR, (uintptr_t)&clock | 1);
}

uint64_t nanoseconds(uint64_t ticks)
{
	int shift = clock.shift;

	return (unsigned __int128)(shift < 0 ? ticks >> -shift : ticks << shift) * clock.multiplier >> 32;
}

uint64_t ticks_in(uint64_t wanted)
{
	return (unsigned __int128)wanted * ((1ull << 52) / nanoseconds(1 << 20)) >> 32;
}

void fail(const char *why)
{
	print("pingpong: failed: ");
	print(why);
	print("\n");
	power_off();
}

static inline void print_number(uint64_t value, unsigned base)
{
	char digits[21], *end = digits + sizeof(digits), *at = end;

	do
		*--at = "0123456789abcdef"[value % base];
	while (value /= base);
	*--at = ' ';
	write_console(at, end - at);
}

void report_number(const char *name, uint64_t value)
{
	print("pingpong: ");
	print(name);
	print_number(value, 10);
	print("\n");
}

void report_samples(const uint32_t *samples, unsigned count)
{
	if (!clock.multiplier)
		fail("KVM gives no clock");
	for (unsigned i = 0; i < count; i++) {
		if (i % 256 == 0)
			print("pingpong: samples");
		print_number(nanoseconds(samples[i]), 16);
		if (i % 256 == 255 || i + 1 == count)
			print("\n");
	}
}
