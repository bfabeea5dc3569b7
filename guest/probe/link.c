/* Finds and enables the mailbox or ivshmem device. */
#include "ivshmem_regs.h"
#include "probe.h"
#include "tandem_regs.h"

struct link link;
static bool is_mailbox;

static void find_device(void)
{
	link.slot = pci_find(TANDEM_PCI_VENDOR, TANDEM_PCI_MAILBOX);
	is_mailbox = link.slot;
	if (!is_mailbox && !(link.slot = pci_find(TANDEM_PCI_VENDOR, IVSHMEM_PCI_DEVICE)))
		fail("there is no mailbox or ivshmem device");
}

/* DATA of channel 0 has vector 0 in every mode. */
static void enable_device(void)
{
	uintptr_t registers;

	pci_enable(link.slot);
	registers = pci_bar(link.slot, TANDEM_BAR_REGS);
	if (is_mailbox) {
		link.doorbell.address = pci_bar(link.slot, TANDEM_BAR_DOORBELLS) + TANDEM_DOORBELL_DATA(0);
		write32(registers + TANDEM_IEN, 1);
	} else {
		link.doorbell.address = registers + IVSHMEM_DOORBELL;
		link.doorbell.value = IVSHMEM_RING(read32(registers + IVSHMEM_POSITION) ^ 1, 0);
	}
	pci_route(link.slot, 0, DATA_VECTOR);
}

void open_link(void (*on_data)(struct interrupt_frame *))
{
	set_handler(DATA_VECTOR, on_data);
	/* For a runner that has no PCI, and has wired this address and DATA_VECTOR itself. */
	link.doorbell.address = number_option("pingpong_doorbell=", 0);
	if (link.doorbell.address)
		return;
	find_device();
	enable_device();
}

void greet(volatile bool *answered)
{
	if (!option("pingpong_greet"))
		return;
	while (!*answered) {
		uint64_t deadline = now() + 1000000000;

		write32(link.doorbell.address, link.doorbell.value);
		while (!*answered && now() < deadline)
			sleep_until(deadline);
	}
}

static INTERRUPT void wake(struct interrupt_frame *frame)
{
	end_of_interrupt();
}

void open_memory(void)
{
	set_handler(DATA_VECTOR, wake);
	find_device();
	link.memory_size = pci_bar_size(link.slot, TANDEM_BAR_SHM);
	enable_device();
	link.memory = (void *)pci_bar(link.slot, TANDEM_BAR_SHM);
}

void open_queue(struct tq *queue, unsigned side)
{
	/* Touch each page now, so that the host's page faults do not fall into a measurement. */
	for (size_t at = 0; at < link.memory_size; at += 4096)
		__atomic_fetch_or((uint32_t *)((char *)link.memory + at), 0, __ATOMIC_SEQ_CST);
	check(queue_open_at(queue, link.memory, link.memory_size, side, &link.doorbell));
}
