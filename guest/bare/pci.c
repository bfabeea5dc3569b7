/* PCI configuration and MSI-X set-up for a freestanding guest. */
#include "pci.h"

#include "bare.h"
#include "tandem_regs.h"

#define COMMAND 0x04
#define BAR(index) (0x10 + 4 * (index))
#define CAPABILITIES 0x34

static uint16_t config_port(unsigned slot, unsigned offset)
{
	out32(0xcf8, 1u << 31 | slot << 11 | offset);
	return 0xcfc;
}

unsigned pci_find(uint16_t vendor, uint16_t device)
{
	for (unsigned slot = 1; slot < 32; slot++)
		if (in32(config_port(slot, 0)) == ((uint32_t)device << 16 | vendor))
			return slot;
	return 0;
}

uintptr_t pci_bar(unsigned slot, unsigned index)
{
	return in32(config_port(slot, BAR(index))) & ~0xfu;
}

uint32_t pci_bar_size(unsigned slot, unsigned index)
{
	uint32_t address = in32(config_port(slot, BAR(index))), size;

	out16(config_port(slot, COMMAND), 0);
	out32(config_port(slot, BAR(index)), ~0u);
	size = -(uint32_t)pci_bar(slot, index);
	out32(config_port(slot, BAR(index)), address);
	return size;
}

void pci_route(unsigned slot, unsigned vector, unsigned cpu_vector)
{
	uintptr_t entry = pci_bar(slot, TANDEM_BAR_MSIX) + 16 * vector;

	write32(entry, MSI_TO_CPU0);
	write32(entry + 8, cpu_vector);
	write32(entry + 12, 0);
}

void pci_enable(unsigned slot)
{
	static const uint32_t places[] = { 0xe0000000, 0xe0001000, 0xc0000000 };
	unsigned msix = in8(config_port(slot, CAPABILITIES));

	/* QEMU's qboot firmware assigns no BAR addresses, so assign any that are missing. */
	for (unsigned index = 0; index < 3; index++)
		if (!pci_bar(slot, index))
			out32(config_port(slot, BAR(index)), places[index]);
	out16(config_port(slot, COMMAND), 0x7);
	/* MSI-X is the only capability. */
	out16(config_port(slot, msix) + 2, 1u << 15);
}
