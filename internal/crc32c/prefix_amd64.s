//go:build !purego

#include "textflag.h"

// Z0 to Z3 hold 256 bytes that have the same CRC as all the input so far. To
// take in 256 more, each 128-bit lane is multiplied by x^2048 modulo the CRC's
// polynomial, one half at a time, and added to the lane that lies 256 bytes on.
#define STEP(lanes, offset) \
	VPCLMULQDQ $0x00, Z4, lanes, Z5    \
	VPCLMULQDQ $0x11, Z4, lanes, lanes \
	VPTERNLOGD $0x96, offset(SI), Z5, lanes

// x^(2048+32) and x^(2048-32) modulo the polynomial, reflected in 33 bits.
DATA factors<>+0(SB)/8, $0xdcb17aa4
DATA factors<>+8(SB)/8, $0xb9e02b86
GLOBL factors<>(SB), RODATA|NOPTR, $16

// func fold(register uint32, b []byte) uint32
TEXT ·fold(SB), NOSPLIT, $256-36
	MOVL register+0(FP), AX
	MOVQ b_base+8(FP), SI
	MOVQ b_len+16(FP), CX

	VBROADCASTI32X4 factors<>(SB), Z4
	VMOVD           AX, X0
	VPXORD          (SI), Z0, Z0
	VMOVDQU64       64(SI), Z1
	VMOVDQU64       128(SI), Z2
	VMOVDQU64       192(SI), Z3

more:
	ADDQ $256, SI
	SUBQ $256, CX
	JLE  reduce
	STEP(Z0, 0)
	STEP(Z1, 64)
	STEP(Z2, 128)
	STEP(Z3, 192)
	JMP  more

reduce:
	VMOVDQU64 Z0, (SP)
	VMOVDQU64 Z1, 64(SP)
	VMOVDQU64 Z2, 128(SP)
	VMOVDQU64 Z3, 192(SP)
	VZEROUPPER
	XORL      AX, AX
	XORL      CX, CX

word:
	CRC32Q (SP)(CX*8), AX
	INCQ   CX
	CMPQ   CX, $32
	JLT    word
	MOVL   AX, ret+32(FP)
	RET
