/* A Multiboot 1 header. With -DFLAT it says itself where the image goes. */
#define MAGIC 0x1badb002
#ifdef FLAT
#define FLAGS 0x10003
#else
#define FLAGS 0x3
#endif

	.text
	.balign 4
header:
	.long MAGIC, FLAGS, -(MAGIC + FLAGS)
	.long header, header, 0, _end, _start

	.globl _start
_start:
	mov $stack_top, %esp
	push %ebx
	push %eax
	call report

	.bss
	.space 4096
stack_top:

	.section .note.GNU-stack, "", @progbits
