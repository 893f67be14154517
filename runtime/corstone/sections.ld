/* The NPU cannot reach CODE and DATA, so what it reads or writes goes in SRAM and DDR. */
ENTRY(reset_handler)

SECTIONS
{
  .text :
  {
    KEEP(*(.vectors))
    *(.text .text.* .rodata .rodata.*)
    /* With -fPIC, the start-up code reads the GOT before it has copied .data. */
    *(.got .got.* .igot.plt)
  } > CODE

  .ARM.extab : { *(.ARM.extab*) } > CODE

  .ARM.exidx :
  {
    __exidx_start = .;
    *(.ARM.exidx*)
    __exidx_end = .;
  } > CODE

  .init_array : ALIGN(4)
  {
    constructors_begin = .;
    KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
    constructors_end = .;
  } > CODE

  .data : ALIGN(8)
  {
    data_begin = .;
    *(.data .data.*)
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

  /* A generated library's constants. The simulator loads them, as a debugger would. */
  .ddr : { *(.ddr) } > DDR

  stack_limit = bss_end;
  stack_top = ORIGIN(DATA) + LENGTH(DATA);
  ASSERT(stack_top - stack_limit >= 16K, "too little room for the stack")

  sram_begin = ORIGIN(SRAM);
  sram_end = ORIGIN(SRAM) + LENGTH(SRAM);
  ddr_begin = ORIGIN(DDR);
  ddr_unused = ALIGN(ORIGIN(DDR) + SIZEOF(.ddr), 32);
  ddr_end = ORIGIN(DDR) + LENGTH(DDR);
}
