<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="tandem pair" tests="2" failures="0" errors="2" skipped="0" time="0.002">
    <testcase classname="tandem.pair" name="a" time="0.002">
      <error type="failed" message="guest a: cannot load the kernel missing: No such file or directory (os error 2)"></error>
      <system-out></system-out>
      <system-err></system-err>
    </testcase>
    <testcase classname="tandem.pair" name="b" time="0.002">
      <error type="failed" message="guest a: cannot load the kernel missing: No such file or directory (os error 2)"></error>
      <system-out></system-out>
      <system-err></system-err>
    </testcase>
  </testsuite>
</testsuites>
