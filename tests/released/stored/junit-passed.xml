<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="tandem pair" tests="2" failures="0" errors="0" skipped="0" time="0.024">
    <testcase classname="tandem.pair" name="a" time="0.024">
      <system-out>pingpong: failed: say pingpong=ping or pingpong=echo
</system-out>
      <system-err></system-err>
    </testcase>
    <testcase classname="tandem.pair" name="b" time="0.024">
      <system-out>pingpong: failed: say pingpong=ping or pingpong=echo
</system-out>
      <system-err></system-err>
    </testcase>
  </testsuite>
</testsuites>
