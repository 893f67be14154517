/* Corstone-320, at its secure addresses. */
MEMORY
{
  CODE (rx) : ORIGIN = 0x11000000, LENGTH = 128K /* boot ROM */
  DATA (rw) : ORIGIN = 0x30000000, LENGTH = 32K  /* DTCM */
  SRAM (rw) : ORIGIN = 0x31000000, LENGTH = 4M
  DDR  (rw) : ORIGIN = 0x70000000, LENGTH = 256M
}
