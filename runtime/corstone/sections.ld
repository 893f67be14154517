/* The image keeps to CODE and DATA. The NPU cannot reach those, so SRAM and DDR are left to it. */
ENTRY(reset_handler)

SECTIONS
{
  .text :
  {
    KEEP(*(.vectors))
    *(.text .text.* .rodata .rodata.*)
  } > CODE

  .ARM.exidx : { *(.ARM.exidx*) } > CODE

  .init_array : ALIGN(4)
  {
    constructors_begin = .;
    KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
    constructors_end = .;
  } > CODE

  .data : ALIGN(8)
  {
    data_begin = .;
    *(.data .data.* .got .got.* .igot.plt)
    data_end = .;
  } > DATA AT > CODE
  data_image = LOADADDR(.data);

  .bss (NOLOAD) : ALIGN(8)
  {
    bss_begin = .;
    *(.bss .bss.* COMMON)
    . = ALIGN(8);
    bss_end = .;
  } > DATA AT > DATA

  stack_limit = bss_end;
  stack_top = ORIGIN(DATA) + LENGTH(DATA);
  ASSERT(stack_top - stack_limit >= 16K, "too little room for the stack")

  sram_begin = ORIGIN(SRAM);
  sram_end = ORIGIN(SRAM) + LENGTH(SRAM);
  ddr_begin = ORIGIN(DDR);
  ddr_end = ORIGIN(DDR) + LENGTH(DDR);
}
