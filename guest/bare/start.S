/*
 * The 32-bit (PVH) and 64-bit entry points. Both reach bare_start() in long mode, with the first 4
 * GiB identity-mapped and accessible from user mode.
 */

#define CODE 0x08
#define DATA 0x10

	.section .note.pvh, "a", @note
	.balign 4
	.long 4, 4, 18
	.asciz "Xen"
	.long start32

	.text
	.code32
start32:
	lgdt gdt_pointer
	mov $0x20, %eax		/* PAE */
	mov %eax, %cr4
	mov $top_table, %eax
	mov %eax, %cr3
	mov $0xc0000080, %ecx	/* EFER */
	mov $0x100, %eax	/* long mode */
	xor %edx, %edx
	wrmsr
	mov $0x80000011, %eax	/* paging */
	mov %eax, %cr0
	mov %ebx, %esi
	ljmp $CODE, $start64

	.code64
	.globl start64
start64:
	lgdt gdt_pointer
	mov $top_table, %eax
	mov %rax, %cr3
	mov $DATA, %eax
	mov %eax, %ds
	mov %eax, %es
	mov %eax, %ss
	mov $stack_top, %esp
	mov %esi, %edi
	push $0
	push $CODE
	push $bare_start
	lretq

	/*
	 * The page tables are built at assembly time, because a software KVM interprets this code
	 * slowly.
	 */
	.data
	.balign 4096
top_table:
	.quad gigabyte_table + 7
	.fill 511, 8, 0
	.globl gigabyte_table
gigabyte_table:
	.irp table, 0, 1, 2, 3
	.quad large_pages + \table * 4096 + 7
	.endr
	.fill 508, 8, 0
large_pages:
	.set page, 0
	.rept 2048
	.quad page << 21 | 0x87
	.set page, page + 1
	.endr

gdt:
	.quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff
gdt_pointer:
	.word gdt_pointer - gdt - 1
	.quad gdt

	.bss
	.balign 16
	.space 16384
stack_top:

	.section .note.GNU-stack, "", @progbits
