<?xml version="1.0" encoding="UTF-8"?>
<sbe:messageSchema xmlns:sbe="http://fixprotocol.io/2016/sbe" package="shop" id="7" version="2"
                   byteOrder="littleEndian">
  <types>
    <composite name="messageHeader">
      <type name="blockLength" primitiveType="uint16"/>
      <type name="templateId" primitiveType="uint16"/>
      <type name="schemaId" primitiveType="uint16"/>
      <type name="version" primitiveType="uint16"/>
    </composite>
    <composite name="groupSizeEncoding">
      <type name="blockLength" primitiveType="uint16"/>
      <type name="numInGroup" primitiveType="uint8"/>
    </composite>
    <composite name="Text">
      <type name="length" primitiveType="uint16"/>
      <type name="varData" primitiveType="uint8" length="0"/>
    </composite>
    <composite name="Price">
      <type name="mantissa" primitiveType="int64" presence="optional" nullValue="9223372036854775807"/>
      <type name="exponent" primitiveType="int8" presence="constant">-9</type>
    </composite>
    <composite name="Date">
      <type name="year" primitiveType="uint16"/>
      <type name="month" primitiveType="uint8"/>
    </composite>
    <type name="Symbol" primitiveType="char" length="11"/>
    <type name="Id" primitiveType="uint64"/>
    <type name="Size" primitiveType="int32" presence="optional"/>
    <type name="Pair" primitiveType="int16" length="2"/>
    <enum name="Side" encodingType="char">
      <validValue name="Buy">B</validValue>
      <validValue name="Sell">S</validValue>
    </enum>
    <set name="Flags" encodingType="uint8">
      <choice name="Last">0</choice>
      <choice name="Implied">4</choice>
    </set>
  </types>
  <sbe:message name="Quotes" id="1" blockLength="24">
    <field name="time" id="1" type="Id"/>
    <field name="symbol" id="2" type="Symbol"/>
    <field name="expiry" id="3" type="Date" offset="20"/>
    <group name="levels" id="4" blockLength="14">
      <field name="price" id="5" type="Price"/>
      <field name="size" id="6" type="Size"/>
    </group>
  </sbe:message>
  <sbe:message name="Trade" id="300">
    <field name="side" id="7" type="Side"/>
    <field name="flags" id="8" type="Flags"/>
    <field name="usual" id="9" type="Side" presence="constant" valueRef="Side.Buy"/>
    <field name="index" id="10" type="Pair"/>
    <field name="ratio" id="11" type="float" sinceVersion="2"/>
    <field name="venue" id="12" type="uint16" sinceVersion="2"/>
    <group name="legs" id="13">
      <field name="leg" id="14" type="uint8"/>
      <group name="fills" id="15">
        <field name="size" id="16" type="Size"/>
      </group>
      <data name="remark" id="17" type="Text"/>
    </group>
    <data name="note" id="18" type="Text" sinceVersion="2"/>
  </sbe:message>
</sbe:messageSchema>
