#include "timer.h"

#include "bare.h"
#include "user.h"

#define KVM_CLOCK_MSR 0x4b564d01
#define TSC_DEADLINE_MSR 0x6e0

/* KVM fills this in. Unlike the TSC, this clock stands still on every host while gdb stops the guest. */
static volatile struct {
	uint32_t version, unused;
	/* A reading of the TSC, and the time of that reading. */
	uint64_t ticks, time;
	uint32_t multiplier;
	int8_t shift;
} clock __attribute__((aligned(32)));

void start_clock(void)
{
	write_msr(KVM_CLOCK_MSR, (uintptr_t)&clock | 1);
	set_up_timer();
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

uint64_t now(void)
{
	for (;;) {
		uint32_t version = clock.version;
		uint64_t time = clock.time + nanoseconds(ticks() - clock.ticks);

		if (version % 2 == 0 && version == clock.version)
			return time;
	}
}

static bool is_in_user_mode(void)
{
	uint16_t selector;

	__asm__("mov %%cs, %0" : "=r"(selector));
	return selector & 3;
}

void sleep_until(uint64_t deadline)
{
	uint64_t alarm = 0;

	if (deadline != FOREVER) {
		uint64_t before = now();

		/* Even a call that is late halts, since that is the only time at which interrupts come. */
		alarm = ticks() + (before < deadline ? ticks_in(deadline - before) : 0);
	}
	if (is_in_user_mode()) {
		user_sleep(alarm);
		return;
	}
	if (alarm)
		write_msr(TSC_DEADLINE_MSR, alarm);
	wait_for_interrupt();
}

void sleep_for(uint64_t duration)
{
	for (uint64_t deadline = now() + duration; now() < deadline;)
		sleep_until(deadline);
}
