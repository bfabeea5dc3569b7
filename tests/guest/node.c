/*
 * Firmware for the tests of whole systems. It carries out the words of its
 * command line in order, and then halts. A mailbox is named by its PCI slot.
 *
 *   say:TEXT     prints a line              prompt:TEXT  prints no line end
 *   off, reset, crash, exit:N               end the boot in that way
 *   send:SLOT    sends the last word plus one, on channel 0
 *   await:SLOT   sleeps until a word comes, and says "word N"
 *   echo:SLOT    answers every message from now on
 *   boots:N      counts its boots in the first mailbox's memory, and resets until the Nth
 */
#include "bare.h"
#include "pci.h"
#include "tandem_regs.h"

#define FIRST_VECTOR 0x40
#define SLOTS 3
#define DEBUG_EXIT_PORT 0xf4
#define RESET_PORT 0x601

static volatile bool has_message[SLOTS];
static uint32_t last_word;

static INTERRUPT void on_slot_1(struct interrupt_frame *frame)
{
	has_message[1] = true;
	end_of_interrupt();
}

static INTERRUPT void on_slot_2(struct interrupt_frame *frame)
{
	has_message[2] = true;
	end_of_interrupt();
}

/* Lets channel 0 of the mailbox interrupt, and returns its registers. */
static uintptr_t mailbox(unsigned slot)
{
	static uintptr_t registers[SLOTS];

	if (!registers[slot]) {
		set_handler(FIRST_VECTOR + slot, slot == 1 ? on_slot_1 : on_slot_2);
		pci_enable(slot);
		registers[slot] = pci_bar(slot, TANDEM_BAR_REGS);
		write32(registers[slot] + TANDEM_IEN, 1);
		pci_route(slot, TANDEM_VECTOR_DATA(0), FIRST_VECTOR + slot);
	}
	return registers[slot];
}

/* Reading DATA also acknowledges. With one vector for all events, the status says which came. */
static uint32_t receive(unsigned slot)
{
	uintptr_t registers = mailbox(slot);
	bool is_simple = TANDEM_CFG_MODE(read32(registers + TANDEM_CFG)) == TANDEM_MODE_SIMPLE;

	do {
		while (!has_message[slot])
			wait_for_interrupt();
		has_message[slot] = false;
	} while (is_simple && !(read32(registers + TANDEM_ISTATUS) & 1));
	return read32(registers + TANDEM_DATA(0));
}

static void say_number(const char *what, uint32_t number)
{
	char digits[12], *first = digits + sizeof(digits);

	*--first = 0;
	*--first = '\n';
	do
		*--first = '0' + number % 10;
	while (number /= 10);
	print(what);
	print(first);
}

static _Noreturn void halt(void)
{
	for (;;)
		__asm__ volatile("cli; hlt");
}

/* What follows `name` in `word`, or NULL. */
static const char *after(const char *word, const char *name)
{
	while (*name)
		if (*word++ != *name++)
			return NULL;
	return word;
}

static uint32_t number(const char *digits)
{
	uint32_t value = 0;

	while (*digits)
		value = 10 * value + *digits++ - '0';
	return value;
}

static void obey(const char *word)
{
	static const uint16_t no_table[5];
	const char *rest;

	if ((rest = after(word, "say:")) || (rest = after(word, "prompt:"))) {
		print(rest);
		print(*word == 's' ? "\n" : "");
	} else if (after(word, "off")) {
		power_off();
	} else if (after(word, "reset")) {
		out8(RESET_PORT, 1);
		halt();
	} else if (after(word, "crash")) {
		__asm__ volatile("lidt %0; ud2" : : "m"(no_table));
	} else if ((rest = after(word, "exit:"))) {
		out32(DEBUG_EXIT_PORT, number(rest));
		halt();
	} else if ((rest = after(word, "send:"))) {
		write32(mailbox(number(rest)) + TANDEM_DATA(0), last_word + 1);
	} else if ((rest = after(word, "await:"))) {
		say_number("word ", last_word = receive(number(rest)));
	} else if ((rest = after(word, "echo:"))) {
		for (unsigned slot = number(rest);;)
			write32(mailbox(slot) + TANDEM_DATA(0), receive(slot));
	} else if ((rest = after(word, "boots:"))) {
		uint32_t boots = __atomic_add_fetch((uint32_t *)pci_bar(1, TANDEM_BAR_SHM), 1, __ATOMIC_SEQ_CST);

		say_number("boot ", boots);
		if (boots < number(rest))
			obey("reset");
	}
}

void guest_main(const void *boot_info)
{
	/* The fourth field of PVH's start info. */
	char *word = (char *)((const uint64_t *)boot_info)[3];

	for (bool is_last = false; !is_last;) {
		char *end = word;

		while (*end && *end != ' ')
			end++;
		is_last = !*end;
		*end = 0;
		obey(word);
		word = end + 1;
	}
	halt();
}
