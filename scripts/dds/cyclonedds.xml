<CycloneDDS>
  <Domain Id="any">
    <General>
      <Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
      <AllowMulticast>false</AllowMulticast>
    </General>
    <Discovery>
      <ParticipantIndex>auto</ParticipantIndex>
      <MaxAutoParticipantIndex>16</MaxAutoParticipantIndex>
      <Peers><Peer Address="127.0.0.1"/></Peers>
    </Discovery>
    <Compatibility><IgnoreTypeInformation>1.15</IgnoreTypeInformation></Compatibility>
    <Internal><SocketReceiveBufferSize max="4MB"/></Internal>
  </Domain>
</CycloneDDS>
